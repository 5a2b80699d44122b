"""Finds the tensors that PEFT would save of one adapter, in a model that is being trained.

PEFT's own way lists every tensor of the model several times, and may ask the Hub for the base
model's config. That takes longer than all the rest of a load. This visits each module once, by
torch's private tables of its children and its parameters.
"""

from collections.abc import Collection
from typing import cast

from torch import Tensor, nn

from ...model.hf.causal_lm import PreTrainedModel
from ..failures import UnreadableError
from .files import AdapterConfigJson


def adapter_tensors(
    model: PreTrainedModel,
    adapter_name: str,
    config: AdapterConfigJson,
    vocab_sizes: Collection[int],
) -> dict[str, Tensor]:
    """An adapter's state dict. `vocab_sizes` are those of the embedding and the head we serve."""
    walk = _Walk(model, adapter_name, config, vocab_sizes)
    walk.visit(model, "")
    return walk.tensors


class _Walk:
    """The state of one `adapter_tensors`."""

    def __init__(
        self,
        model: PreTrainedModel,
        adapter_name: str,
        config: AdapterConfigJson,
        vocab_sizes: Collection[int],
    ) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._adapter_name = adapter_name
        self._bias = config.get("bias")
        self._saved_tables = _saved_tables(model, adapter_name, config, vocab_sizes)

    def visit(self, module: nn.Module, prefix: str, is_in_saved_table: bool = False) -> None:
        is_in_saved_table = is_in_saved_table or module in self._saved_tables
        if is_in_saved_table or self._bias in ("all", "lora_only"):
            self._take_base_parameters(module, prefix, is_in_saved_table)
        is_wrapper = hasattr(type(module), "adapter_layer_names")
        # PEFT's wrappers name their children that have an entry for each adapter.
        by_adapter = cast("Collection[str]", module.adapter_layer_names) if is_wrapper else ()
        for name, child in module._modules.items():
            if child is None or name == "lora_dropout":
                continue
            if name in by_adapter:
                # A head that is tied to the embedding's trained tokens has no rows of its own.
                if name != "trainable_tokens_delta" or not module.tied_adapter:
                    self._take_entry(child, prefix + name)
            elif not is_wrapper or name != "original_module":
                self.visit(child, f"{prefix}{name}.", is_in_saved_table)
            elif not _has_entry(module, "modules_to_save", self._adapter_name):
                self.visit(child, prefix, is_in_saved_table)  # only another adapter replaces it

    def _take_entry(self, by_adapter: nn.Module, key: str) -> None:
        entry = by_adapter._modules.get(self._adapter_name)
        if entry is None:
            if (parameter := by_adapter._parameters.get(self._adapter_name)) is not None:
                self.tensors[key] = parameter
            return
        own = entry.state_dict() if entry._modules or entry._buffers else entry._parameters
        for name, tensor in own.items():
            if tensor is not None:
                self.tensors[f"{key}.{name}"] = tensor

    def _take_base_parameters(
        self, module: nn.Module, prefix: str, is_in_saved_table: bool
    ) -> None:
        has_trained_bias = self._bias == "all" or prefix.endswith(".base_layer.")
        for name, parameter in module._parameters.items():
            if parameter is not None and (
                is_in_saved_table or (name == "bias" and has_trained_bias)
            ):
                self.tensors[prefix + name] = parameter


def _saved_tables(
    model: PreTrainedModel,
    adapter_name: str,
    config: AdapterConfigJson,
    vocab_sizes: Collection[int],
) -> set[nn.Module]:
    """The embedding and the head if they were resized, or else those of them that have LoRA."""
    both = (model.get_input_embeddings(), model.get_output_embeddings())
    tables = {table for table in both if table is not None}
    if model.config.get_text_config().vocab_size in vocab_sizes:
        tables = {
            table
            for table in tables
            if config.get("trainable_token_indices") is None
            and any(_has_entry(table, own, adapter_name) for own in ("lora_A", "lora_embedding_A"))
        }
    if any(getattr(table, "merged_adapters", None) for table in tables):
        raise UnreadableError("LoRA is merged into its embedding or head: call unmerge_adapter()")
    return tables


def _has_entry(wrapper: nn.Module, child: str, adapter_name: str) -> bool:
    return adapter_name in getattr(wrapper, child, ())
