"""From an adapter's files to its packed weights, or to all that is wrong with it."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import AdapterError, too_large
from ..request import LoRARequest
from ..step import Adapter
from ..targets import Targets
from . import files, host_memory, settings
from .deltas import Deltas
from .keys import Ledger
from .matching import match
from .packing import Packer
from .sharing import share_of


class Reading(NamedTuple):
    adapter: Adapter
    values: Tensor
    """Each rank's share, end to end."""
    folder: Path
    placed: dict[str, str]
    """Where each tensor of the file went."""


def refusal(request: LoRARequest, *reasons: str) -> AdapterError:
    return AdapterError.refusing(f"{request.lora_name!r} ({request.lora_path})", reasons)


@torch.no_grad()
def read_adapter(request: LoRARequest, targets: Targets, pool_size: int) -> Reading:
    reasons: list[str] = []
    ledger, base = Ledger(), targets.embedding.weight
    try:
        folder = files.locate(request.lora_path)
        if parsed := settings.parse(files.read_config(folder), reasons):
            with _beside_the_steps(base.device):
                tensors = files.read_tensors(folder)
                deltas = match(tensors, parsed, targets, ledger)
            reasons += ledger.reasons() + _objections(parsed, deltas)
            reasons += [] if tensors else ["it holds no tensors"]
    except (files.UnreadableError, settings.SlowPatternError) as error:
        reasons.append(str(error))
    if reasons or parsed is None:
        raise refusal(request, *reasons)

    shares = (share_of(deltas, targets.sites, rank) for rank in range(targets.ranks))
    packers = [Packer(share, targets.shares or targets.sites, base.dtype) for share in shares]
    packer = packers[0]
    if packer.size > pool_size:
        raise refusal(request, too_large(packer.size, pool_size))
    values = host_memory.zeros(packer.size * targets.ranks, base.dtype, base.device)
    for own, part in zip(packers, values.chunk(targets.ranks), strict=True):
        own.fill(part)
        if name := own.non_finite(part):
            reason = f"it has weights that are NaN or infinite in {base.dtype}, at {name}"
            raise refusal(request, reason)

    solitary = "DoRA" if parsed.dora else "activated LoRA" if parsed.invocation else None
    traits = (deltas.vocab_size, parsed.invocation, solitary, sorted(deltas.replaced))
    digest = hashlib.sha256(repr((traits, packer.layout.blocks)).encode())
    digest.update(packer.layout.starts.data)
    digest.update(host_memory.as_bytes(values))
    has_vocabulary = deltas.blocks or deltas.vocab_size != len(targets.head.weight)
    adapter = Adapter(
        digest.digest(),
        packer.size,
        len(packer.layout.starts),
        packer.layout,
        vocab_size=deltas.vocab_size if has_vocabulary else None,
        invocation=parsed.invocation,
        solitary=solitary,
        replaced=frozenset(deltas.replaced),
        adapted=frozenset(deltas.adapted),
    )
    return Reading(adapter, values, folder, ledger.placed)


def _objections(parsed: settings.Settings, deltas: Deltas) -> list[str]:
    if not parsed.invocation:
        return []
    reasons = []
    if parsed.dora or deltas.replaced or deltas.blocks:
        reasons.append("alora_invocation_tokens goes only with plain LoRA on linears")
    if max(parsed.invocation) >= deltas.vocab_size:
        reasons.append(f"alora_invocation_tokens exceed the vocabulary of {deltas.vocab_size}")
    return reasons


@contextlib.contextmanager
def _beside_the_steps(device: torch.device) -> Iterator[None]:
    """Some tensors are set against the model's weights on the device, on a stream of their own."""
    on_gpu = device.type == "cuda"
    with torch.cuda.stream(torch.cuda.Stream(device)) if on_gpu else contextlib.nullcontext():
        yield
