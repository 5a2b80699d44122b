"""What a checkpoint's quantization_config says: which scheme each module's weight is in."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import ClassVar, NamedTuple

from ....errors import quote
from ..schemes import Scheme
from .fields import Fields


class ModuleInfo(NamedTuple):
    """What a config may choose a module by."""

    name: str
    classes: frozenset[str]
    """The names of its class and of that one's bases. An expert's linear is a Linear."""
    is_head: bool = False
    is_expert: bool = False


class Method(ABC):
    """One value of `quant_method`, with its settings. Each refuses what we cannot load."""

    names: ClassVar[tuple[str, ...]]
    """Its `quant_method`, and then vLLM's other values of `quantization` for it."""
    is_exhaustive: ClassVar[bool] = False
    """Whether its config names every linear that is left whole. Most writers skip some unsaid."""
    kv_cache_refusal: str | None = None
    """Why its scales cannot serve an FP8 KV cache, if they cannot."""

    @abstractmethod
    def scheme_for(self, module: ModuleInfo) -> Scheme | None:
        """None if the config leaves this module in floating point."""

    @abstractmethod
    def schemes(self) -> list[Scheme]:
        """All that it uses."""

    def _read_kv_cache_scheme(self, fields: Fields) -> None:
        """compressed-tensors' description of a KV cache, which ModelOpt has taken over."""
        scheme = fields.raw("kv_cache_scheme")
        if isinstance(scheme, dict):
            found = (scheme.get("type"), scheme.get("num_bits"), scheme.get("strategy") or "tensor")
            if found != ("float", 8, "tensor"):
                kind, bits, unit = map(quote, found)
                self.kv_cache_refusal = f"its kv_cache_scheme is {kind} of {bits} bits by {unit}"
        elif scheme not in (None, "FP8"):
            self.kv_cache_refusal = f"its kv_cache_scheme is {quote(scheme)}"


class ModuleList:
    """A config's list of modules, each of which stands for all that is inside it too.

    Writers differ in how much of a name they give, so any run of its components will do.
    """

    def __init__(
        self, entries: Iterable[str], as_pattern: Callable[[str], re.Pattern[str]]
    ) -> None:
        """`as_pattern` reads an entry that is not a plain name. It is matched from the start."""
        self._names = {entry.removesuffix(".weight").strip(".") for entry in entries}
        self._patterns = [as_pattern(e) for e in self._names if not re.fullmatch(r"[\w.]*", e)]

    def __contains__(self, name: str) -> bool:
        parts = name.split(".")
        ends = range(1, len(parts) + 1)
        if any(".".join(parts[start:end]) in self._names for end in ends for start in range(end)):
            return True
        outer = [".".join(parts[:end]) for end in ends]
        return any(pattern.fullmatch(module) for pattern in self._patterns for module in outer)
