"""A step's plan, as rank 0 sends it to the workers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..adapters.adapter import Placement, Upload
from ..kv_cache.page_table import Fork
from ..scheduler.plan import Chunk, PlacedAdapter, PromptScore, Sample, StepPlan, VocabularyEdit


class _AdapterMessage(NamedTuple):
    """A `PlacedAdapter` for workers, which know an uploaded adapter by where it starts."""

    start: int
    scale: float


class _EditMessage(NamedTuple):
    """A `VocabularyEdit` for workers."""

    adapters: Sequence[_AdapterMessage]
    rows: slice
    samples: slice


class PlanMessage(NamedTuple):
    """What a worker needs of a plan. It runs the head for its logits, and is told the tokens."""

    chunks: Sequence[Chunk]
    sample_rows: Sequence[int]
    prompt_scores: Sequence[PromptScore]
    adapters: Sequence[_AdapterMessage]
    edits: Sequence[_EditMessage]
    forks: Sequence[Fork]
    uploads: Sequence[Placement]
    """Their weights follow the message."""

    @classmethod
    def from_plan(cls, plan: StepPlan) -> "PlanMessage":
        def brief(adapters: Sequence[PlacedAdapter]) -> list[_AdapterMessage]:
            return [_AdapterMessage(placement.start, scale) for placement, scale in adapters]

        return cls(
            chunks=plan.chunks,
            sample_rows=[sample.row for sample in plan.samples],
            prompt_scores=plan.prompt_scores,
            adapters=brief(plan.adapters),
            edits=[
                _EditMessage(brief(e.adapters), e.rows, e.samples) for e in plan.vocabulary_edits
            ],
            forks=plan.forks,
            uploads=[upload.placement for upload in plan.uploads],
        )

    def to_plan(self, resident: Mapping[int, Placement], uploads: Sequence[Upload]) -> StepPlan:
        def placed(adapters: Sequence[_AdapterMessage]) -> list[PlacedAdapter]:
            return [PlacedAdapter(resident[start], scale) for start, scale in adapters]

        return StepPlan(
            chunks=self.chunks,
            samples=[Sample(row) for row in self.sample_rows],
            prompt_scores=self.prompt_scores,
            adapters=placed(self.adapters),
            uploads=uploads,
            forks=self.forks,
            vocabulary_edits=[
                VocabularyEdit(placed(e.adapters), e.rows, e.samples) for e in self.edits
            ],
        )
