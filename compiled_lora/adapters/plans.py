"""How an adapter is packed, and a cache of that for tensors that come again with new values."""

import json
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from .adapter import Adapter
from .peft.deltas import Factor
from .store.packing import Packer
from .tensor_source import TensorSource

_MAX_PLANS = 8


class PackingPlan(NamedTuple):
    """An adapter that has been matched to the model and checked, but for its values."""

    adapter: Adapter
    """Its hash is of all but the values."""
    packers: Sequence[Packer]
    """One for each rank."""
    destinations: dict[str, str]
    warnings: list[str]


class _KeyedFactor(NamedTuple):
    """A `Factor` with keys in place of its tensors."""

    a_key: str
    b_key: str
    scale: float
    outputs: slice
    expert: int | None


class _Cached(NamedTuple):
    """A plan that holds no tensor, and the factors that its one packer needs."""

    plan: PackingPlan
    factors: Sequence[_KeyedFactor]


class PlanCache:
    """Spares a trainer's updates the matching, which takes longer than their copies.

    It keeps a plan only if each tensor is packed as it is, since the config, the keys and the
    shapes then decide all of it. Safe on any thread.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_form: OrderedDict[Hashable, _Cached] = OrderedDict()

    def find(self, source: TensorSource) -> PackingPlan | None:
        form = _form_of(source)
        with self._lock:
            if (cached := self._by_form.pop(form, None)) is None:
                return None
            self._by_form[form] = cached
        tensors = source.read_tensors()
        factors = [
            Factor(tensors[a_key], tensors[b_key], scale, outputs, expert)
            for a_key, b_key, scale, outputs, expert in cached.factors
        ]
        return cached.plan._replace(packers=[cached.plan.packers[0].with_factors(factors)])

    def add(self, source: TensorSource, plan: PackingPlan) -> None:
        packer, *others = plan.packers
        key_of = {id(tensor): key for key, tensor in source.read_tensors().items()}
        packed = {id(tensor) for factor in packer.factors for tensor in (factor.a, factor.b)}
        if others or not packer.has_only_factors or packed != key_of.keys():
            return
        factors = [
            _KeyedFactor(key_of[id(a)], key_of[id(b)], scale, outputs, expert)
            for a, b, scale, outputs, expert in packer.factors
        ]
        cached = _Cached(plan._replace(packers=[packer.with_factors([])]), factors)
        with self._lock:
            self._by_form[_form_of(source)] = cached
            if len(self._by_form) > _MAX_PLANS:
                self._by_form.popitem(last=False)


def _form_of(source: TensorSource) -> Hashable:
    """All of an adapter but its values."""
    tensors = source.read_tensors()
    kinds = tuple([(tensor.shape, tensor.dtype, tensor.layout) for tensor in tensors.values()])
    return json.dumps(source.read_config()), tuple(tensors), kinds
