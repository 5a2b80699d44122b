"""Answers the questions of the routes that only ask a tokenizer, in the engine's process."""

from typing import Final

from ..api.lora_request import LoRAChoice
from ..engine.loop import EngineLoop
from ..errors import RequestError
from .messages import Detokenize, Tokenize, TokenizerQuery, Tokens

MAX_TOKENIZED: Final = 2**18
"""Tokens in a text that is only tokenised, unless the model takes more."""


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
