"""The last event of a request whose own output cannot be built: its error, and nothing else."""

from typing import TYPE_CHECKING

from ..api.outputs import AnyRequestOutput, CompletionOutput, RequestOutput
from ..scheduler.finish import Finish

if TYPE_CHECKING:
    from .request_state import RequestState


def bare_output(request: "RequestState", finish: Finish) -> AnyRequestOutput:
    """An output in which every answer is empty, and has ended like this."""
    if request.sequences[0].is_pooled:  # whose output is bare once it has failed
        return request.output()
    answers = [
        CompletionOutput(
            index=index,
            text="",
            token_ids=[],
            cumulative_logprob=None,
            logprobs=None,
            finish_reason=finish.reason,
            stop_reason=finish.stop_reason,
        )
        for index in range(len(request.sequences))
    ]
    return RequestOutput(
        request_id=request.request_id,
        prompt=request.prompt.text,
        prompt_token_ids=request.prompt.token_ids,
        prompt_logprobs=None,
        outputs=answers,
        finished=True,
        lora_request=request.lora_request,
        num_cached_tokens=request.num_cached_tokens,
    )
