"""Parses a request's JSON at a bounded cost, and names the first thing that is wrong with it."""

from collections.abc import Callable, Sized
from typing import Annotated, ClassVar, Final, Self, TypeAlias, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
)
from pydantic_core import PydanticCustomError, PydanticKnownError, from_json

from ...api.vllm_options import accepts_field, field_refusal
from ...errors import quote
from ..messages import ApiError

MAX_BODY_BYTES: Final = 2**22
"""Not counting the URLs of images."""
MAX_BYTES_WITH_IMAGES: Final = 2**25
MAX_ITEMS: Final = 100_000
"""Most strings, lists and objects in a body. Each costs far more than the bytes that spell it."""

_MAX_PARAM = 100

_T = TypeVar("_T")
ListOf: TypeAlias = Annotated[list[_T], Field(fail_fast=True)]
"""A list that is refused at its first bad item. A plain one builds an error for each."""
Json: TypeAlias = dict[str, object]


def at_most(count: int) -> BeforeValidator:
    """Limits an object's entries before they are checked, where `max_length` does so after."""

    def check(value: object) -> object:
        if isinstance(value, Sized) and len(value) > count:
            context = {"field_type": "Object", "max_length": count, "actual_length": len(value)}
            raise PydanticKnownError("too_long", context)
        return value

    return BeforeValidator(check)


def chosen_by(tag_of: Callable[[object], str | None], expected: str) -> Discriminator:
    """Makes a union try one branch, so that its error is the real cause. Tags are `<bracketed>`."""
    message = f"Input should be {expected}"
    return Discriminator(tag_of, custom_error_type="no_branch", custom_error_message=message)


def text_or_list(value: object) -> str | None:
    """The tag of a union of those two."""
    if isinstance(value, str):
        return "<text>"
    return "<list>" if isinstance(value, list) else None


TextOr: TypeAlias = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[ListOf[_T], Tag("<list>")],
    chosen_by(text_or_list, "text or a list of parts"),
]


def of_type(*names: str, default: str | None = None) -> BeforeValidator:
    """Refuses an object by its field `type`, before the other fields of that type are blamed."""

    def check(value: object) -> object:
        if isinstance(value, dict) and (value.get("type") or default) not in names:
            context = {"given": quote(value.get("type")), "names": " or ".join(names)}
            raise PydanticCustomError(
                "type", "the type {given} is not supported: use {names}", context
            )
        return value

    return BeforeValidator(check)


def by_type(*names: str, default: str | None = None) -> Discriminator:
    """Chooses among objects by their field `type`. Each branch is tagged with one of these."""

    def tag_of(value: object) -> str | None:
        kind = value.get("type", default) if isinstance(value, dict) else None
        return f"<{kind}>" if kind in names else None

    return chosen_by(tag_of, f"an object whose type is {' or '.join(names)}: no other is supported")


class Body(BaseModel):
    """A JSON object of a request, which refuses any unknown field that asks for something."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    max_bytes: ClassVar[int] = MAX_BODY_BYTES

    def num_image_bytes(self) -> int:
        """How much of the body is the URLs of images."""
        return 0

    def model_post_init(self, _: object) -> None:
        for name, value in (self.model_extra or {}).items():
            if not accepts_field(name, value):
                raise ApiError(400, field_refusal(name), name[:_MAX_PARAM])

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """The body that these bytes spell. Raises ApiError."""
        _check_items(data)
        try:
            fields = from_json(data)  # refuses lone surrogates, deep nesting and giant numbers
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        try:
            body = cls.model_validate(fields)
        except ValidationError as error:
            raise _first_fault(error) from None
        if len(data) > MAX_BODY_BYTES and len(data) - body.num_image_bytes() > MAX_BODY_BYTES:
            raise too_large()
        return body


def too_large() -> ApiError:
    """The refusal of a body beyond either limit."""
    limits = f"{MAX_BODY_BYTES:,} bytes, or {MAX_BYTES_WITH_IMAGES:,} with a chat's images"
    return ApiError(413, f"a request's body may have {limits}")


def _check_items(data: bytes) -> None:
    """Refuse what would be slow to parse, by punctuation alone, in a few passes over the bytes."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    num_items = unescaped.count(b'"') // 2
    if num_items <= MAX_ITEMS:
        between_strings = b"".join(unescaped.split(b'"')[::2])
        if len(between_strings) > MAX_BODY_BYTES:
            raise too_large()
        num_items += between_strings.count(b"[") + between_strings.count(b"{")
    if num_items > MAX_ITEMS:
        raise ApiError(400, f"a body may hold {MAX_ITEMS:,} strings, lists and objects")


def _first_fault(error: ValidationError) -> ApiError:
    first = error.errors(include_input=False)[0]
    steps = [str(step)[:_MAX_PARAM] for step in first["loc"]]
    path = [step for step in steps if not step.startswith("<")]
    # pydantic's own words for this name our class.
    cause = "Input should be an object" if first["type"] == "model_type" else first["msg"]
    return ApiError(400, f"{'.'.join(path) or 'the body'}: {cause}", path[0] if path else None)
