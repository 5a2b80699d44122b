"""The bounds that start-up settles, and that no step may exceed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from ..adapters.adapter import PoolLimits
from ..kv_cache.manager import Paging

MAX_PADDING: Final = 256
"""A step that would need as many rows of padding runs at its own size."""

_MAX_ENCODED_ROWS = 2048
"""A tower spends several times as long on a row as the text model does, and decodes must wait."""
_MAX_VERIFIED_ROWS = 512
"""Beyond this many rows a step is bound by arithmetic, and their logits would take gigabytes."""


@dataclass(frozen=True)
class Limits:
    """The engine's settings as they come out for one model on one device."""

    max_num_batched_tokens: int
    max_num_seqs: int
    max_model_len: int
    page_size: int
    num_pages: int
    pool: PoolLimits
    num_speculative_tokens: int = 0
    padded_sizes: Sequence[int] = ()
    """Rising. A step with a prompt costs as much as the next of these that holds its rows."""
    windows: Sequence[int] = (0,)
    """For each layer group, the window behind which its pages are freed, or 0."""
    num_state_slots: int = 0
    """0 for a model without recurrent layers."""
    num_count_slots: int = 0
    """For penalties. Each running sequence can have one."""
    max_short_length: int | None = None
    """With longrope, the most tokens that a sequence may have and take the short factors."""

    @property
    def paging(self) -> Paging:
        return Paging(self.page_size, self.windows, self.max_num_batched_tokens)

    @property
    def pages_per_group(self) -> int:
        """Times `page_size`, the tokens that the KV cache holds if no window frees any."""
        return self.num_pages // len(self.windows)

    @property
    def max_encoded_rows(self) -> int:
        """Most rows of images' features that the tower makes in one step, unless of one image."""
        return min(self.max_num_batched_tokens, _MAX_ENCODED_ROWS)

    @property
    def num_feature_rows(self) -> int:
        """Most such rows that stay on the device, likewise."""
        return 2 * self.max_num_batched_tokens

    @property
    def max_step_adapters(self) -> int:
        """Most distinct adapters in one step."""
        return self.pool.max_loras or min(self.max_num_seqs, self.pool.max_step_tiles)

    @property
    def max_num_samples(self) -> int:
        """Most rows of one step that a token is drawn from."""
        with_all_drafts = self.max_num_seqs * (self.num_speculative_tokens + 1)
        with_one_draft = self.max_num_seqs + self.num_speculative_tokens
        return min(with_all_drafts, max(with_one_draft, _MAX_VERIFIED_ROWS))
