"""Runs only what a model's own code does after its body."""

from collections.abc import Mapping

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from . import internals


def head_alone(
    model: PreTrainedModel, replaced: Mapping[nn.Module, nn.Module] = {}
) -> PreTrainedModel:
    """A copy that takes its `inputs_embeds` for final hidden states, with any children replaced."""
    body = model.base_model
    return internals.with_children_replaced(model, {body: _FinishedBody(body), **replaced})


class _BodyOutput(BaseModelOutputWithPastAndCrossAttentions):
    """Has every field that a head's code may read."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


class _FinishedBody(nn.Module):
    """Stands in for the body, and gives the hidden states that it is handed."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        # Some heads read a plain attribute of the body's, such as a factor.
        vars(self).update({name: value for name, value in vars(body).items() if name[0] != "_"})
        if hasattr(body, "decoder"):  # some heads call this, not the body that wraps it
            self.decoder = _FinishedBody(nn.Module())

    def forward(self, *_: object, inputs_embeds: torch.FloatTensor, **__: object) -> _BodyOutput:
        return _BodyOutput(last_hidden_state=inputs_embeds)
