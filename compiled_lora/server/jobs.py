"""What the engine's process makes of a job, and of a question about tokens."""

from typing import TYPE_CHECKING

from ..api.lora_request import LoRAChoice
from ..api.request import Request
from ..engine.loop import EngineLoop
from .messages import Job, PromptInfo, TokenizerQuery

if TYPE_CHECKING:
    from ..engine.request_state import RequestState


def request_of(job: Job, prompt_index: int, request_id: str, lora: LoRAChoice) -> Request:
    """The engine's request for one of a job's prompts."""
    return Request(request_id, job.prompts[prompt_index], job.params, lora, job.json_schema)


def describe_prompt(job: Job, state: "RequestState") -> PromptInfo:
    """What the HTTP process must know of a prepared prompt, to write its response."""
    return PromptInfo(len(state.prompt.token_ids), state.prompt_text() if job.echo else "")


def answer_query(loop: EngineLoop, query: TokenizerQuery, lora: LoRAChoice) -> object:
    """Answer with the tokenizer of these adapters."""
    raise NotImplementedError
