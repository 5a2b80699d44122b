"""The bodies of the routes that only ask a tokenizer."""

from pydantic import Field, StrictInt

from ...api.request import PromptOptions
from ..config import ServingConfig
from ..messages import ApiError, Detokenize, Tokenize, TokenizerQuery
from .anthropic import MessagesFields
from .body import ListOf
from .chat import ChatFields, ChatMessage
from .generation import ModelRequest


class TokenizeRequest(ModelRequest, ChatFields):
    """The body of /tokenize: a prompt, or a chat."""

    prompt: str | None = None
    messages: ListOf[ChatMessage] = Field(default_factory=list)
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    def query(self, config: ServingConfig) -> TokenizerQuery:
        if (self.prompt is None) != bool(self.messages):
            raise ApiError(400, "give either prompt or messages", "prompt")
        prompt = self.chat(config.protocol) if self.prompt is None else self.prompt
        question = Tokenize(
            prompt, PromptOptions(self.add_special_tokens), bool(self.return_token_strs)
        )
        return TokenizerQuery(self.named_adapters(config), question)


class CountTokensRequest(ModelRequest, MessagesFields):
    """The body of /v1/messages/count_tokens."""

    def query(self, config: ServingConfig) -> TokenizerQuery:
        return TokenizerQuery(self.named_adapters(config), Tokenize(self.chat(config.protocol)))


class DetokenizeRequest(ModelRequest):
    """The body of /detokenize."""

    tokens: ListOf[StrictInt]

    def query(self, config: ServingConfig) -> TokenizerQuery:
        return TokenizerQuery(self.named_adapters(config), Detokenize(self.tokens))
