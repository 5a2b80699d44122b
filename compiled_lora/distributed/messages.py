"""A step's plan, as rank 0 sends it to the workers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..adapters.adapter import Placement, Upload
from ..kv_cache.page_table import Fork
from ..scheduler.plan import (
    Chunk,
    PlacedAdapter,
    PromptScore,
    Sample,
    StepImages,
    StepPlan,
    VocabularyEdit,
)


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
    images: StepImages | None
    """Every rank runs the tower. The encodings here lack their adapters, which are next."""
    tower_adapters: Sequence[Sequence[_AdapterMessage]]

    @classmethod
    def from_plan(cls, plan: StepPlan) -> "PlanMessage":
        def brief(adapters: Sequence[PlacedAdapter]) -> list[_AdapterMessage]:
            return [_AdapterMessage(placement.start, scale) for placement, scale in adapters]

        encodings = plan.images.encodings if plan.images else ()
        bare = [each._replace(adapters=()) for each in encodings]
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
            images=plan.images and plan.images._replace(encodings=bare),
            tower_adapters=[brief(each.adapters) for each in encodings],
        )

    def to_plan(self, resident: Mapping[int, Placement], uploads: Sequence[Upload]) -> StepPlan:
        def placed(adapters: Sequence[_AdapterMessage]) -> list[PlacedAdapter]:
            return [PlacedAdapter(resident[start], scale) for start, scale in adapters]

        bare = self.images.encodings if self.images else ()
        encodings = [
            each._replace(adapters=placed(own))
            for each, own in zip(bare, self.tower_adapters, strict=True)
        ]
        return StepPlan(
            chunks=self.chunks,
            samples=[Sample(row) for row in self.sample_rows],
            prompt_scores=self.prompt_scores,
            adapters=placed(self.adapters),
            uploads=uploads,
            forks=self.forks,
            images=self.images and self.images._replace(encodings=encodings),
            vocabulary_edits=[
                VocabularyEdit(placed(e.adapters), e.rows, e.samples) for e in self.edits
            ],
        )
