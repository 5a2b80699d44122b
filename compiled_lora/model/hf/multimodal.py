"""Finds the text model inside a multimodal one, whether or not it has a class of its own."""

import copy
import logging
from collections.abc import Callable
from typing import Final, NamedTuple

import torch
import transformers
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from ...errors import UnsupportedModelError
from .head import head_alone

logger = logging.getLogger(__name__)

_USUAL_TEXT_KEYS: Final = {
    r"^language_model\.lm_head\.": "lm_head.",
    r"^language_model\.model\.": "model.",
    r"^model\.language_model\.": "model.",
}
"""Where most checkpoints keep their text model. For those whose whole model cannot be built."""

_WHOLE: Final = "whole_model"
"""The attribute in which a text model keeps the `WholeModel` that it is a part of."""


class WholeModel(NamedTuple):
    """A multimodal model, and where in it text passes."""

    model: PreTrainedModel
    body_name: str
    head_name: str

    @classmethod
    def of(cls, model: PreTrainedModel) -> "WholeModel":
        """Raises LookupError if the model does not say where they are."""
        names = {module: name for name, module in model.named_modules()}
        head = model.get_output_embeddings() or model.get_decoder().get_output_embeddings()
        return cls(model, names[_body_of(model)], names[head])

    def text_prefixes(self, text_model: PreTrainedModel) -> dict[str, str]:
        """From where it has the body and the head to where its text model has them."""
        names = {module: name for name, module in text_model.named_modules()}
        return {
            f"{self.body_name}.": f"{names[_body_of(text_model)]}.".lstrip("."),
            f"{self.head_name}.": f"{names[text_model.get_output_embeddings()]}.",
        }


def _body_of(model: PreTrainedModel) -> nn.Module:
    decoder: nn.Module = model.get_decoder()  # which may come with its head
    return getattr(decoder, "base_model", decoder)


def is_multimodal(hf_config: PreTrainedConfig) -> bool:
    return hf_config is not hf_config.get_text_config()


def text_key_mapping(hf_config: PreTrainedConfig) -> dict[str, str] | None:
    """From a checkpoint's keys to those of its text model, where they differ."""
    return _USUAL_TEXT_KEYS if is_multimodal(hf_config) else None


def build_whole_model(hf_config: PreTrainedConfig) -> WholeModel | None:
    """The model with its towers and no values, if it has any and transformers can build them."""
    if not is_multimodal(hf_config):
        return None
    try:
        with torch.device("meta"):
            model: PreTrainedModel = transformers.AutoModelForMultimodalLM.from_config(
                copy.deepcopy(hf_config), trust_remote_code=False, attn_implementation="eager"
            )
        return WholeModel.of(model.eval())
    except Exception as error:  # a tower may need anything, and text needs no tower
        logger.warning(
            "adapters with tensors for this model's towers will be refused: %.200r", error
        )
        return None


def set_whole_model(text_model: PreTrainedModel, whole: WholeModel | None) -> None:
    setattr(text_model, _WHOLE, whole)


def whole_model_of(text_model: PreTrainedModel) -> WholeModel | None:
    return getattr(text_model, _WHOLE, None)


def names_in_whole_model(text_model: PreTrainedModel) -> Callable[[str], str]:
    """From a module's name in a text model to its name in the multimodal one, if there is one."""
    whole = whole_model_of(text_model)
    prefixes = whole.text_prefixes(text_model) if whole else {}

    def rename(name: str) -> str:
        path = f"{name}."
        own = (
            old + path.removeprefix(new) for old, new in prefixes.items() if path.startswith(new)
        )
        return next(own, path).removesuffix(".")

    return rename


def text_head(text_model: PreTrainedModel) -> PreTrainedModel:
    """`head_alone`, in the code of the model that has the head.

    A multimodal model may scale or cap its logits otherwise than its text model's class would.
    """
    whole = whole_model_of(text_model)
    if whole is None:
        return head_alone(text_model)
    owner = whole.model.get_submodule(whole.head_name.rpartition(".")[0])
    if not isinstance(owner, PreTrainedModel) or owner.base_model is owner:
        return head_alone(text_model)
    head = whole.model.get_submodule(whole.head_name)
    return head_alone(owner, {head: text_model.get_output_embeddings()})


class TextOnlyModel(PreTrainedModel, GenerationMixin):
    """A multimodal model's body and head, for those that have no causal-LM class."""

    base_model_prefix = "model"
    _supports_attention_backend = True

    def __init__(self, config: PreTrainedConfig, whole: WholeModel) -> None:
        super().__init__(config)
        body = whole.model.get_submodule(whole.body_name)
        head = whole.model.get_submodule(whole.head_name)
        is_decoder = isinstance(body, PreTrainedModel) and type(body.config) is type(config)
        if not (is_decoder and isinstance(head, nn.Linear)):
            raise UnsupportedModelError("its text does not pass through one decoder and one head")
        set_whole_model(self, whole)
        self.model = type(body)(config)
        self.lm_head = nn.Linear(head.in_features, head.out_features, bias=head.bias is not None)
        embedding = self.model.get_input_embeddings()
        name = next(name for name, module in self.named_modules() if module is embedding)
        self._tied_weights_keys = {"lm_head.weight": f"{name}.weight"}
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(self, **inputs: object) -> CausalLMOutputWithPast:
        output: CausalLMOutputWithPast = text_head(self)(inputs_embeds=self.model(**inputs)[0])
        return output
