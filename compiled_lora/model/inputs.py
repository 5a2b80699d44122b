"""The tensors that a step hands the model.

This one table decides their layout in the input buffer, their views, and which of their sizes are
dynamic in compiled code. A new input is a field here, and its values in `runner.input_buffers`.
"""

from enum import Enum, StrEnum, auto
from typing import Annotated, Final, NamedTuple, get_type_hints

import torch
from torch import Tensor

from ..images.processed import NUM_POSITION_AXES
from ..ops.layout import Run, Segment
from ..ops.sample_tables import Settings


class Axis(StrEnum):
    """What an input has one row for."""

    TOKENS = "tokens"
    TILES = "tiles"
    SAMPLES = "samples"
    GRAPH_SAMPLES = "graph_samples"
    PREVIOUS_SAMPLES = "previous_samples"
    DECODES = "decodes"
    PREFILLS = "prefills"
    TWO_WAY = "two_way"
    PAGES = "pages"
    DECODE_RUNS = "decode_runs"
    PREFILL_RUNS = "prefill_runs"
    BLOCKS = "blocks"


class GroupColumns(Enum):
    """The columns of an input that has one for each layer group."""

    ALL = auto()
    BUT_FIRST = auto()

    def count(self, num_groups: int) -> int:
        return num_groups if self is GroupColumns.ALL else num_groups - 1


class Field(NamedTuple):
    """How one input is laid out."""

    axis: Axis
    num_columns: int | GroupColumns | None = None
    """None for a vector."""
    dtype: torch.dtype = torch.int32
    is_from_host: bool = True
    """If so, it is in the step's one copy. If not, the device fills it."""


_SEGMENT_COLUMNS = len(Segment._fields)
_RUN_COLUMNS = len(Run._fields)


class StepInputs(NamedTuple):
    """One step's rows. A row of padding is all zeros: it writes to page 0, and sees nothing."""

    token_ids: Annotated[Tensor, Field(Axis.TOKENS)]
    """A negative id stands for one of `previous_token_ids`: see `resolve_placeholders`."""
    positions: Annotated[Tensor, Field(Axis.TOKENS)]
    uses_long_rope: Annotated[Tensor, Field(Axis.TOKENS)]
    previous_token_ids: Annotated[Tensor, Field(Axis.PREVIOUS_SAMPLES, is_from_host=False)]
    """What the step before has sampled."""
    sample_rows: Annotated[Tensor, Field(Axis.SAMPLES)]
    sample_settings: Annotated[
        Tensor, Field(Axis.GRAPH_SAMPLES, len(Settings._fields), torch.float64)
    ]
    """For the `ops.sample` that ends a full graph. If they are all padding, that draws nothing."""

    # The KV cache, as `ops.attention` takes it.
    slot_mapping: Annotated[Tensor, Field(Axis.TOKENS)]
    """Where each row's key and value go, in the first layer group: most models have no other."""
    other_slot_mappings: Annotated[Tensor, Field(Axis.TOKENS, GroupColumns.BUT_FIRST)]
    decodes: Annotated[Tensor, Field(Axis.DECODES, _SEGMENT_COLUMNS)]
    prefills: Annotated[Tensor, Field(Axis.PREFILLS, _SEGMENT_COLUMNS)]
    two_way: Annotated[Tensor, Field(Axis.TWO_WAY, _SEGMENT_COLUMNS)]
    pages: Annotated[Tensor, Field(Axis.PAGES, GroupColumns.ALL)]

    # Recurrent state, as `ops.recurrent` takes it.
    state_saves: Annotated[Tensor, Field(Axis.TOKENS)]
    decode_runs: Annotated[Tensor, Field(Axis.DECODE_RUNS, _RUN_COLUMNS)]
    prefill_runs: Annotated[Tensor, Field(Axis.PREFILL_RUNS, _RUN_COLUMNS)]
    blocks: Annotated[Tensor, Field(Axis.BLOCKS)]

    # Adapters, as `ops.lora` and `ops.layout.NormOverrides` take them.
    tile_spans: Annotated[Tensor, Field(Axis.TOKENS, 2)]
    tile_scales: Annotated[Tensor, Field(Axis.TILES, dtype=torch.float32)]
    norm_tiles: Annotated[Tensor, Field(Axis.TOKENS)]
    """One more than the tile that holds a row's own norms; 0 if it has none."""

    uses_inputs_embeds: Annotated[Tensor, Field(Axis.TOKENS)]
    """Whether a row takes `inputs_embeds` in place of its token's embedding."""
    inputs_embeds: Annotated[Tensor, Field(Axis.TOKENS, is_from_host=False)]

    # Images, as `hf.image_rows` takes them.
    is_image: Annotated[Tensor, Field(Axis.TOKENS)]
    image_features: Annotated[Tensor, Field(Axis.TOKENS, is_from_host=False)]
    position_offsets: Annotated[Tensor, Field(Axis.TOKENS, NUM_POSITION_AXES)]


class HeadInputs(NamedTuple):
    """The rows whose logits are wanted, which need not be all of a step's."""

    hidden_states: Annotated[Tensor, Field(Axis.TOKENS, is_from_host=False)]
    tile_spans: Annotated[Tensor, Field(Axis.TOKENS, 2)]
    tile_scales: Annotated[Tensor, Field(Axis.TILES, dtype=torch.float32)]


def fields_of(inputs: type[StepInputs | HeadInputs]) -> dict[str, Field]:
    hints = get_type_hints(inputs, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items()}


STEP_FIELDS: Final = fields_of(StepInputs)


def sample_indices(token_ids: Tensor) -> Tensor:
    """Undo `scheduler.plan.placeholder`: i for each id -1 - i, and 0 for a real token."""
    return (-1 - token_ids).clamp(min=0)


def resolve_placeholders(token_ids: Tensor, previous_token_ids: Tensor) -> Tensor:
    """Replace each placeholder with the sample that it stands for."""
    token_ids = token_ids.long()
    return torch.where(token_ids < 0, previous_token_ids[sample_indices(token_ids)], token_ids)
