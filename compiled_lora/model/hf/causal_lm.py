"""Calls a transformers causal language model in two halves, with its code unchanged."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel as PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ...errors import UnsupportedModelError
from .attention import Attention
from .multimodal import text_head

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class CausalLM:
    """A model's body and its head, each from rows to rows."""

    def __init__(self, model: PreTrainedModel, aux_layers: Sequence[int] = ()) -> None:
        """`aux_layers` numbers the layers, in order, whose inputs `hidden_states` gives too."""
        self.layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
        self._body = model.base_model
        self._head = text_head(model)
        self._has_aux_layers = bool(aux_layers)
        if aux_layers:
            if len(self.layers) != model.config.num_hidden_layers:
                name = type(model).__name__
                raise UnsupportedModelError(f"the hidden states of {name}'s layers cannot be read")
            for index, layer in enumerate(self.layers):
                hook = _collecting_input(times=aux_layers.count(index))
                layer.register_forward_pre_hook(hook, with_kwargs=True)

    def hidden_states(
        self,
        token_ids: Tensor,
        position_ids: Tensor,
        attention: Attention,
        **layer_arguments: object,
    ) -> Tensor:
        """Each row's final hidden state, followed by its inputs to the `aux_layers`."""
        aux_hidden_states: list[Tensor] = []
        if self._has_aux_layers:
            layer_arguments["aux_hidden_states"] = aux_hidden_states
        output = self._body(
            input_ids=token_ids[None],
            position_ids=position_ids,
            use_cache=False,
            engine_attention=attention,
            **layer_arguments,
        )
        batch: Tensor = output[0]
        if self._has_aux_layers:
            batch = torch.cat([batch, *aux_hidden_states], dim=-1)
        return batch[0]

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Each row's logits, with whatever the model's own code does to them."""
        batch: Tensor = self._head.forward(inputs_embeds=hidden_states[None]).logits
        return batch[0]


def _collecting_input(times: int) -> Callable[..., _Arguments]:
    """A hook that adds a layer's input to the list handed down, and hides that from the layer."""

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        kwargs["aux_hidden_states"].extend([args[0]] * times)
        return args, {name: value for name, value in kwargs.items() if name != "aux_hidden_states"}

    return hook
