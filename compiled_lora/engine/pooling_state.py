"""A request to classify or embed, on its way through the engine, and the output made from it."""

from typing import TypeVar

import numpy as np

from ..adapters.accounts import Lease
from ..api.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionDelta,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
)
from ..api.request import Request
from ..scheduler.finish import Finish
from ..scheduler.plan import Pooled
from ..scheduler.pooling import PoolingSequence
from ..scheduler.sequence import Sequence
from .prompts import TokenizedPrompt
from .request_state import RequestState

_R = TypeVar("_R", bound=PoolingRequestOutput[PoolingOutput])


class PoolingState(RequestState):
    """A prepared request that has no answer, and one output: its last."""

    def __init__(
        self, request: Request, prompt: TokenizedPrompt, sequence: PoolingSequence, lease: Lease
    ) -> None:
        super().__init__(request, prompt, [sequence], lease, tokenizer=None)
        self._sequence = sequence

    def read_token(self, sequence: Sequence) -> None:
        """Drop the token with which its sequence has ended."""

    def output(self) -> ClassificationRequestOutput | EmbeddingRequestOutput:
        if self._sequence.pooling.task == "classify":
            return self._whole(ClassificationRequestOutput, self._classification())
        return self._whole(EmbeddingRequestOutput, self._embedding())

    def bare_output(self, finish: Finish) -> ClassificationRequestOutput | EmbeddingRequestOutput:
        return self.output()  # a sequence that has failed has no result

    def take_deltas(self) -> list[CompletionDelta]:
        if (finish := self._sequence.finish) is None:
            return []
        delta = CompletionDelta(
            answer_index=0,
            text="",
            token_ids=[],
            logprobs=[],
            finish_reason=finish.reason,
            stop_reason=finish.stop_reason,
            is_user_error=finish.is_user_error,
            prompt_logprobs=[],
            num_cached_tokens=self.num_cached_tokens,
            pooled=self.output().outputs,
        )
        return [delta]

    def _whole(self, kind: type[_R], outputs: PoolingOutput) -> _R:
        if finish := self._sequence.finish:
            outputs.finish_reason = finish.reason
            outputs.stop_reason = finish.stop_reason
        return kind(
            request_id=self.request_id,
            prompt=self.prompt.text,
            prompt_token_ids=self.prompt.token_ids,
            outputs=outputs,
            finished=self.finished,
            lora_request=self.lora_request,
            num_cached_tokens=self.num_cached_tokens,
        )

    def _classification(self) -> ClassificationOutput:
        if (logits := self._sequence.result) is None:
            return ClassificationOutput()
        assert self._sequence.classifier is not None
        names = self._sequence.classifier.labels
        likeliest = int(logits.argmax())
        return ClassificationOutput(
            logits=logits.tolist(),
            probs=_probabilities(logits).tolist(),
            label=names[likeliest] if names else f"LABEL_{likeliest}",  # as transformers names them
        )

    def _embedding(self) -> EmbeddingOutput:
        if (vector := self._sequence.result) is None:
            return EmbeddingOutput()
        if self._sequence.pooling.normalize and vector.any():
            vector = vector / np.sqrt(np.square(vector).sum())
        return EmbeddingOutput(embedding=vector.astype(np.float32).tolist())


def _probabilities(logits: Pooled) -> Pooled:
    """A softmax. One label stands against a logit of 0, which makes it a sigmoid."""
    rivals = np.append(logits, 0.0) if len(logits) == 1 else logits
    weights = np.exp(rivals - rivals.max())
    probabilities: Pooled = weights[: len(logits)] / weights.sum()
    return probabilities
