"""Draws a combination of features from a seed, and knows which ones the engine refuses."""

import random
from typing import NamedTuple

from tests.quantization.checkpoints import WRITERS
from tests.quantization.published import NOT_SERVED, SETTINGS

FAMILIES = {
    "dense": ["llama", "qwen3", "gemma3_text", "phi3", "gemma4_text-e2b"],
    "experts": ["qwen3_moe", "gpt_oss", "qwen2_moe", "deepseek_v3"],
    "hybrid": ["qwen3_5_text", "qwen3_5_moe_text", "granitemoehybrid", "lfm2"],
    "images": ["qwen3_vl", "gemma3", "llava", "qwen3_5"],
}
RECURRENT = {*FAMILIES["hybrid"], "qwen3_5"}
WEIGHTS = ["plain", "fp8", "bitsandbytes", "gptq"]
SPECULATION = [None, "ngram", "draft_model", "eagle3"]
PUBLISHED = [name for name in WRITERS if name not in NOT_SERVED and name not in SETTINGS]
"""Checkpoints that each format's own library has written. They bring their own models."""


class Case(NamedTuple):
    seed: int
    kind: str
    family: str
    weights: str
    speculation: str | None
    device: str
    dtype: str
    kv_cache_dtype: str
    num_ranks: int
    is_compiled: bool
    is_batch_invariant: bool
    caches_prefixes: bool
    is_short_of_pages: bool

    @property
    def quantization(self):
        """The setting, for a format that is made as the model loads."""
        return self.weights if self.weights in ("fp8", "bitsandbytes") else None

    @property
    def is_rounded(self):
        return self.dtype != "float32" or self.kv_cache_dtype == "fp8"

    def __str__(self):
        flags = [name for name, value in self._asdict().items() if value is True]
        flags += ["gpu"] * (self.device == "cuda")
        flags += ["fp8_kv"] * (self.kv_cache_dtype == "fp8") + ["ranks"] * (self.num_ranks > 1)
        parts = (self.seed, self.family, self.weights, self.speculation, self.dtype, *flags)
        return "-".join(str(part).removeprefix("is_") for part in parts if part is not None)


def draw(seed, device="cpu", compiled=0.0, published=0.0, invariant=0.0):
    """The last three are chances, since those cases take far longer or need a GPU.

    Any 16 seeds from a multiple of 16 have every pair of a kind, a format and a method, and 64
    have every triple.
    """
    rng = random.Random(seed)
    row, column, square = seed % 4, seed // 4 % 4, seed // 16
    kind = list(FAMILIES)[row]
    case = Case(
        seed=seed,
        kind=kind,
        family=rng.choice(FAMILIES[kind]),
        weights=WEIGHTS[column],
        speculation=SPECULATION[(row + column + square) % 4],
        device=device,
        dtype=rng.choice(["float32", "float32", "bfloat16"]),
        kv_cache_dtype=rng.choice(["auto"] * 4 + ["fp8"]),
        num_ranks=2 if rng.random() < 0.15 and device == "cpu" else 1,
        is_compiled=rng.random() < compiled,
        is_batch_invariant=rng.random() < invariant,
        caches_prefixes=rng.random() < 0.8,
        is_short_of_pages=rng.random() < 0.7,
    )
    if rng.random() < published:
        # Their widths are chosen to be awkward, and two ranks can divide few of them.
        family = rng.choice(PUBLISHED)
        return case._replace(kind="published", family=family, weights="plain", num_ranks=1)
    return case


def refusal(case):
    """Words of the error with which the engine must refuse to start, or None if it must start."""
    if (case.family, case.speculation) == ("ct-w4a16", "eagle3") and not case.is_batch_invariant:
        return "EAGLE-3 head .* hidden_size"  # the one model that is wider than the head
    has_fixed_sums = case.device == "cuda" and case.is_compiled and case.family not in RECURRENT
    return "batch_invariant" if case.is_batch_invariant and not has_fixed_sums else None
