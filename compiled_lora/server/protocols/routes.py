"""The routes that run the model, each with the body that it takes."""

from typing import Final

from .anthropic import MessagesRequest
from .chat import ChatCompletionRequest
from .completions import CompletionRequest
from .generation import JobRequest
from .pooling import ClassifyRequest, EmbeddingRequest
from .responses import ResponsesRequest

JOB_ROUTES: Final[dict[str, type[JobRequest]]] = {
    "/v1/completions": CompletionRequest,
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
    "/v1/embeddings": EmbeddingRequest,
    "/classify": ClassifyRequest,
}
