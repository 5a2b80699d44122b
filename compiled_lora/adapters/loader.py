"""From an adapter's source to its packed weights, or to all that is wrong with it."""

import contextlib
import dataclasses
import hashlib
import logging
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..api.lora_request import InMemoryLoRARequest, LoRARequest
from ..errors import AdapterError, AsleepError
from ..model.targets import AdapterTargets
from ..utils.parallel import parallel_map, pieces
from .adapter import Adapter
from .failures import UnreadableError
from .gate import Gate
from .mixing import too_large
from .peft.classifier import label_names
from .peft.config import PeftConfig, parse_config
from .peft.deltas import Deltas
from .peft.files import MODEL_CONFIG
from .peft.keys import NOT_SERVED, MatchReport
from .peft.matching import match_tensors
from .peft.patterns import SlowPatternError
from .plans import PackingPlan, PlanCache
from .sources import AdapterSource, open_source
from .store import pinned_memory
from .store.packing import Packer
from .store.sharding import shard_deltas
from .tensor_source import TensorSource

logger = logging.getLogger(__name__)

_BYTES_HASHED_AT_ONCE = 2**21
_HALF_A_HASH = 16
_HOST = torch.device("cpu")


class LoadedAdapter(NamedTuple):
    """An adapter that has been read, checked and packed."""

    adapter: Adapter
    values: Tensor
    """Each rank's shard of the packed weights, end to end: in host memory, or staged."""
    source: AdapterSource
    destinations: dict[str, str]
    """Where each of the source's tensors went."""
    warnings: list[str]
    """Why it may do less than its owner thinks."""


def refusal(request: LoRARequest, *reasons: str) -> AdapterError:
    return AdapterError.refusing(f"{request.lora_name!r} ({request.lora_path})", reasons)


@contextlib.contextmanager
def refusing_failures(request: LoRARequest) -> Iterator[None]:
    """Make whatever fails in the block this adapter's error, so that it ends only its requests."""
    try:
        yield
    except AdapterError:
        raise
    except (UnreadableError, AsleepError) as error:
        raise refusal(request, str(error)) from error
    except Exception as error:
        if not isinstance(error, MemoryError | OSError):
            logger.exception("reading the adapter %r failed", request.lora_name)
        raise refusal(request, f"reading it failed with {error!r:.300}") from error


class AdapterLoader:
    """Reads adapters for one model. Safe on any thread."""

    def __init__(self, targets: AdapterTargets, pool_size: int) -> None:
        self._targets = targets
        self._pool_size = pool_size
        self._stream = torch.cuda.Stream(targets.device) if targets.device.type == "cuda" else None
        """Keeps a read's work on the device, such as DoRA's norms, out of the steps' stream.

        All reads share it, since cuBLAS keeps a workspace for every stream that it has met.
        """
        self.make_locks()

    def make_locks(self) -> None:
        """A forked child needs its own, since it lacks the threads that held its parent's."""
        self.gate = Gate()
        """Every read is inside it."""
        self._plans = PlanCache()

    def borrow(self, request: LoRARequest) -> TensorSource | None:
        """The source of a request whose adapter is in memory. For the thread that brought it."""
        if not isinstance(request, InMemoryLoRARequest):
            return None
        with refusing_failures(request):
            return TensorSource(request, self._targets)

    def load(self, request: LoRARequest, source: AdapterSource | None = None) -> LoadedAdapter:
        """Read an adapter, by default from where the request says. Raises only AdapterError."""
        with self.gate.entered(), refusing_failures(request), torch.no_grad():
            source = source or self.borrow(request) or open_source(request.lora_path)
            if isinstance(source, TensorSource):
                plan, values = self._pack_tensors(request, source)
                # It is never read again, so it needs only a hash that no other weights have had.
                content_hash = plan.adapter.content_hash[:_HALF_A_HASH] + os.urandom(_HALF_A_HASH)
            else:
                plan = self._plan(request, source)
                values = self._pack(request, plan, _HOST)
                of_values = _hash_pieces(pinned_memory.as_bytes(values))
                content_hash = hashlib.sha256(plan.adapter.content_hash + of_values).digest()
        adapter = dataclasses.replace(plan.adapter, content_hash=content_hash)
        return LoadedAdapter(adapter, values, source, plan.destinations, plan.warnings)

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

    def is_repeat(self, loaded: LoadedAdapter, known: Adapter, values: Tensor | None) -> bool:
        """Whether tensors have given an adapter that is known already, with these values."""
        is_alike = loaded.adapter.content_hash[:_HALF_A_HASH] == known.content_hash[:_HALF_A_HASH]
        if not is_alike or values is None or values.device != loaded.values.device:
            return False
        with self._on_own_stream():
            return torch.equal(values.view(torch.int64), loaded.values.view(torch.int64))

    def _on_own_stream(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()

    def _pack_tensors(
        self, request: LoRARequest, source: TensorSource
    ) -> tuple[PackingPlan, Tensor]:
        """From a GPU, pack on the device. But other ranks get their shards by way of the host."""
        if source.is_on_gpu and self._stream and self._targets.num_ranks == 1:
            try:
                with self._on_own_stream():
                    return self._pack_tensors_on(self._targets.device, request, source)
            except torch.OutOfMemoryError:
                logger.warning(
                    "the device has no room to pack the adapter %r, so the host does, more slowly",
                    request.lora_name,
                )
            finally:
                self._stream.synchronize()  # the trainer may write as soon as this returns
        return self._pack_tensors_on(_HOST, request, source)

    def _pack_tensors_on(
        self, device: torch.device, request: LoRARequest, source: TensorSource
    ) -> tuple[PackingPlan, Tensor]:
        source = source.on(device)
        plan = self._plans.find(source)
        if plan is None:
            plan = self._plan(request, source)
            self._plans.add(source, plan)
        return plan, self._pack(request, plan, device)

    def _plan(self, request: LoRARequest, source: AdapterSource) -> PackingPlan:
        targets = self._targets
        report = MatchReport()
        reasons: list[str] = []
        try:
            with source.unchanged():
                config = parse_config(source.read_config(), reasons)
                if config is None:
                    raise refusal(request, *reasons)
                tensors = source.read_tensors()
            with self._on_own_stream():
                deltas = match_tensors(tensors, config, targets, report)
        except (UnreadableError, SlowPatternError) as error:
            raise refusal(request, *reasons, str(error)) from error
        reasons += report.reasons() + _activation_faults(config, deltas) + _task_faults(deltas)
        if not tensors:
            reasons.append("it holds no tensors")
        if reasons:
            raise refusal(request, *reasons)
        packers = [
            Packer(shard_deltas(deltas, targets.sites, rank), targets.rank_sites, targets.dtype)
            for rank in range(targets.num_ranks)
        ]
        first = packers[0]  # every rank's shard has the same layout
        if first.size > self._pool_size:
            raise refusal(request, too_large(first.size, self._pool_size))
        warnings = _warnings(config, report) + _added_token_warnings(deltas, targets)
        adapter = self._describe(config, deltas, first, _read_labels(source, deltas, warnings))
        return PackingPlan(adapter, packers, report.destinations, warnings)

    def _pack(self, request: LoRARequest, plan: PackingPlan, device: torch.device) -> Tensor:
        dtype = self._targets.dtype
        size = plan.adapter.size * len(plan.packers)
        if device == _HOST:
            values = pinned_memory.zeros(size, dtype, self._targets.device)
        else:
            values = torch.zeros(size, dtype=dtype, device=device)
        for packer, shard in zip(plan.packers, values.chunk(len(plan.packers)), strict=True):
            packer.fill(shard)
            if name := packer.find_non_finite(shard):
                reason = f"it has weights that are NaN or infinite in {dtype}, at {name}"
                raise refusal(request, reason)
        return values

    def _describe(
        self, config: PeftConfig, deltas: Deltas, packer: Packer, labels: tuple[str, ...]
    ) -> Adapter:
        layout = packer.layout
        traits = (deltas.vocab_size, config.invocation_tokens, config.exclusive_kind, deltas.task)
        classifier = (layout.classifier_weight, layout.classifier_bias, labels)
        tower = (layout.tower_lora, layout.tower_replaced)
        described = (traits, classifier, sorted(deltas.replaced), layout.vocabulary, tower)
        digest = hashlib.sha256(repr(described).encode())
        digest.update(layout.tile_table.data)
        has_vocabulary = layout.vocabulary or deltas.vocab_size != self._targets.vocab_size
        return Adapter(
            content_hash=digest.digest(),
            size=packer.size,
            num_tiles=len(layout.tile_table),
            layout=layout,
            vocab_size=deltas.vocab_size if has_vocabulary else None,
            invocation_tokens=config.invocation_tokens,
            exclusive_kind=config.exclusive_kind,
            replaced=frozenset(deltas.replaced),
            adapted=frozenset(deltas.adapted),
            task=deltas.task,
            labels=labels,
        )


def _hash_pieces(data: memoryview) -> bytes:
    """Each piece's SHA-256, end to end. To make two of these equal, one must break SHA-256."""
    parts = [data[piece] for piece in pieces(len(data), _BYTES_HASHED_AT_ONCE)]
    return b"".join(parallel_map(lambda part: hashlib.sha256(part).digest(), parts))


def _activation_faults(config: PeftConfig, deltas: Deltas) -> list[str]:
    """What stands against an activated LoRA."""
    if not config.invocation_tokens:
        return []
    reasons = []
    if deltas.task != "generate":
        reasons.append("alora_invocation_tokens goes only with the task_type CAUSAL_LM, as in PEFT")
    elif config.use_dora or deltas.replaced or deltas.vocabulary.tensors():
        reasons.append("alora_invocation_tokens goes only with plain LoRA on linears")
    elif deltas.tower.lora:
        reasons.append("alora_invocation_tokens does not go with LoRA on the vision tower")
    if max(config.invocation_tokens) >= deltas.vocab_size:
        reasons.append(f"alora_invocation_tokens exceed the vocabulary of {deltas.vocab_size}")
    return reasons


def _task_faults(deltas: Deltas) -> list[str]:
    if deltas.task == "classify" and not deltas.classifier:
        return [
            "task_type is SEQ_CLS, but it has no score.weight: train it on "
            "AutoModelForSequenceClassification, with 'score' in modules_to_save"
        ]
    if deltas.classifier and deltas.task != "classify":
        return ["it has a classifier, which its task_type does not use: set that to 'SEQ_CLS'"]
    return []


def _read_labels(source: AdapterSource, deltas: Deltas, warnings: list[str]) -> tuple[str, ...]:
    """The names of a classifier's labels. If they cannot be its own, `warnings` says so."""
    if deltas.classifier is None:
        return ()
    num_labels = len(deltas.classifier.weight)
    model_config = source.read_other_config(MODEL_CONFIG)
    labels = label_names(model_config, num_labels)
    if model_config.get("id2label") and not labels:
        warnings.append(f"id2label does not name just its {num_labels} labels, so none is named")
    return labels


def _added_token_warnings(deltas: Deltas, targets: AdapterTargets) -> list[str]:
    if deltas.vocab_size <= targets.embedding.out_features:
        return []
    return [
        f"its added tokens take token 0's row in {name}, since PEFT does not save theirs"
        for name in targets.side_tables
    ]


def _warnings(config: PeftConfig, report: MatchReport) -> list[str]:
    warnings = []
    if config.alpha == 0:
        warnings.append("lora_alpha is 0, so its LoRA adds nothing but where alpha_pattern says")
    if outside := [key for key, place in report.destinations.items() if place == NOT_SERVED]:
        warnings.append(
            f"{len(outside)} of its {len(report.destinations)} tensors, such as {outside[0]}, "
            "are for parts of the model that no request passes through"
        )
    return warnings
