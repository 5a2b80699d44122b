"""From an adapter's source to its packed weights, or to all that is wrong with it."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..api.lora_request import LoRARequest
from ..errors import AdapterError
from ..model.targets import AdapterTargets
from .adapter import Adapter, AdapterLayout
from .mixing import too_large
from .peft.config import PeftConfig, SlowPatternError, parse_config
from .peft.deltas import Deltas
from .peft.files import UnreadableError
from .peft.keys import MatchReport
from .peft.matching import match_tensors
from .sources import AdapterSource, open_source
from .store import pinned_memory
from .store.packing import Packer
from .store.sharding import shard_deltas


class LoadedAdapter(NamedTuple):
    """An adapter that has been read, checked and packed."""

    adapter: Adapter
    values: Tensor
    """Each rank's shard of the packed weights, end to end, in host memory."""
    source: AdapterSource
    destinations: dict[str, str]
    """Where each of the source's tensors went."""


def refusal(request: LoRARequest, *reasons: str) -> AdapterError:
    return AdapterError.refusing(f"{request.lora_name!r} ({request.lora_path})", reasons)


class AdapterLoader:
    """Reads adapters for one model. Safe on any thread."""

    def __init__(self, targets: AdapterTargets, pool_size: int) -> None:
        self._targets = targets
        self._pool_size = pool_size

    @torch.no_grad()
    def load(self, request: LoRARequest, source: AdapterSource | None = None) -> LoadedAdapter:
        """Read an adapter, by default from where the request says."""
        report = MatchReport()
        reasons: list[str] = []
        try:
            source = source or open_source(request.lora_path)
            config = parse_config(source.read_config(), reasons)
            if config is None:
                raise refusal(request, *reasons)
            with _side_stream(self._targets.device):
                tensors = source.read_tensors()
                deltas = match_tensors(tensors, config, self._targets, report)
        except (UnreadableError, SlowPatternError) as error:
            raise refusal(request, *reasons, str(error)) from error
        reasons += report.reasons() + _activation_faults(config, deltas)
        if not tensors:
            reasons.append("it holds no tensors")
        if reasons:
            raise refusal(request, *reasons)
        layout, values = self._pack(request, deltas)
        adapter = self._describe(config, deltas, layout, values)
        return LoadedAdapter(adapter, values, source, report.destinations)

    def reload(self, request: LoRARequest, source: AdapterSource, adapter: Adapter) -> Tensor:
        """The packed weights of an adapter that has left every tier."""
        loaded = self.load(request, source)
        if loaded.adapter.content_hash != adapter.content_hash:
            raise refusal(
                request,
                "its files have changed, and the weights that were loaded have been evicted: "
                "reload it with load_inplace, or raise lora_disk_bytes",
            )
        return loaded.values

    def _pack(self, request: LoRARequest, deltas: Deltas) -> tuple[AdapterLayout, Tensor]:
        targets = self._targets
        packers = [
            Packer(shard_deltas(deltas, targets.sites, rank), targets.rank_sites, targets.dtype)
            for rank in range(targets.num_ranks)
        ]
        first = packers[0]  # every rank's shard has the same layout
        if first.size > self._pool_size:
            raise refusal(request, too_large(first.size, self._pool_size))
        values = pinned_memory.zeros(first.size * len(packers), targets.dtype, targets.device)
        for packer, shard in zip(packers, values.chunk(len(packers)), strict=True):
            packer.fill(shard)
            if name := packer.find_non_finite(shard):
                reason = f"it has weights that are NaN or infinite in {targets.dtype}, at {name}"
                raise refusal(request, reason)
        return first.layout, values

    def _describe(
        self, config: PeftConfig, deltas: Deltas, layout: AdapterLayout, values: Tensor
    ) -> Adapter:
        traits = (deltas.vocab_size, config.invocation_tokens, config.exclusive_kind)
        digest = hashlib.sha256(repr((traits, sorted(deltas.replaced), layout.vocabulary)).encode())
        digest.update(layout.tile_table.data)
        digest.update(pinned_memory.as_bytes(values))
        has_vocabulary = layout.vocabulary or deltas.vocab_size != self._targets.vocab_size
        return Adapter(
            content_hash=digest.digest(),
            size=len(values) // self._targets.num_ranks,
            num_tiles=len(layout.tile_table),
            layout=layout,
            vocab_size=deltas.vocab_size if has_vocabulary else None,
            invocation_tokens=config.invocation_tokens,
            exclusive_kind=config.exclusive_kind,
            replaced=frozenset(deltas.replaced),
            adapted=frozenset(deltas.adapted),
        )


def _activation_faults(config: PeftConfig, deltas: Deltas) -> list[str]:
    """What stands against an activated LoRA."""
    if not config.invocation_tokens:
        return []
    reasons = []
    if config.use_dora or deltas.replaced or deltas.vocabulary.tensors():
        reasons.append("alora_invocation_tokens goes only with plain LoRA on linears")
    if max(config.invocation_tokens) >= deltas.vocab_size:
        reasons.append(f"alora_invocation_tokens exceed the vocabulary of {deltas.vocab_size}")
    return reasons


@contextlib.contextmanager
def _side_stream(device: torch.device) -> Iterator[None]:
    """Keep work on the model's weights, such as DoRA's norms, out of the steps' stream."""
    on_gpu = device.type == "cuda"
    with torch.cuda.stream(torch.cuda.Stream(device)) if on_gpu else contextlib.nullcontext():
        yield
