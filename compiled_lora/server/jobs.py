"""What the engine's process makes of a job, and of a question about tokens."""

from typing import TYPE_CHECKING, Final

from ..api.lora_request import LoRAChoice
from ..api.request import Request
from ..engine.loop import EngineLoop
from ..errors import RequestError
from .messages import Detokenize, Job, PromptInfo, Tokenize, TokenizerQuery, Tokens

if TYPE_CHECKING:
    from ..engine.request_state import RequestState

MAX_TOKENIZED: Final = 2**18
"""Tokens in a text that is only tokenised, unless the model takes more."""


def request_of(job: Job, prompt_index: int, request_id: str, lora: LoRAChoice) -> Request:
    """The engine's request for one of a job's prompts."""
    prompt = job.prompts[prompt_index]
    return Request(request_id, prompt, job.pooling or job.params, lora, job.options, job.priority)


def describe_prompt(job: Job, state: "RequestState") -> PromptInfo:
    """What the HTTP process must know of a prepared prompt, to write its response."""
    return PromptInfo(
        num_tokens=len(state.prompt.token_ids),
        echo=state.prompt_text() if job.echo else "",
        token_ids=state.prompt.token_ids if job.returns_token_ids else None,
        reply=state.prompt.reply,
    )


def answer_query(loop: EngineLoop, query: TokenizerQuery, lora: LoRAChoice) -> object:
    """Answer with the tokenizer of these adapters."""
    vocabulary = loop.vocabulary_of(lora)
    tokenizer = vocabulary.require_tokenizer("this route")
    processor = loop.core.input_processor
    limit = max(MAX_TOKENIZED, processor.max_model_len)
    match query.question:
        case Tokenize(prompt, options, returns_names):
            ids = processor.prompts.encode(prompt, vocabulary, options, limit)
            return Tokens(ids, [*tokenizer.convert_ids_to_tokens(ids)] if returns_names else None)
        case Detokenize(token_ids):
            if len(token_ids) > limit:
                raise RequestError(f"tokens may hold {limit:,} ids", "tokens")
            ids = vocabulary.check_ids("tokens", token_ids)
            return tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    return {
        "tokenizer_class": type(tokenizer).__name__,
        "chat_template": tokenizer.chat_template,
        "model_max_length": processor.max_model_len,
        **tokenizer.special_tokens_map,
    }
