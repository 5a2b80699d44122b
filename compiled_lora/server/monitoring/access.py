"""What is known of each HTTP request, for the access log and for the routes."""

import uuid
from dataclasses import dataclass, field

from starlette.requests import Request


@dataclass
class AccessRecord:
    """One HTTP request. Its route fills in what it learns."""

    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    model: str | None = None
    """As the client has named it, so it may name nothing."""
    num_prompt_tokens: int = 0
    num_output_tokens: int = 0
    stream_error_status: int | None = None
    """The status of an error that came after a 200 had been sent."""


def record_of(request: Request) -> AccessRecord:
    record: AccessRecord = request.scope.setdefault("access_record", AccessRecord())
    return record
