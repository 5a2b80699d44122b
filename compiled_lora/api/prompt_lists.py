"""Reads the arguments of Python's calls that take one prompt or several."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import TypeAlias, TypeVar, cast

from ..errors import RequestError
from .lora_request import LoRAChoice
from .pooling_params import PoolingParams
from .request import Chat, Conversation, Prompt, Request

_T = TypeVar("_T")

PoolingPrompts: TypeAlias = Prompt | Conversation | Sequence[Prompt | Conversation]


def each_prompt(prompts: object) -> list[Prompt]:
    """A list of prompts, whether one was given or several."""
    is_one = isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)
    each = [prompts] if is_one else list(cast(Iterable[object], prompts))
    is_one_prompts_ids = bool(each) and isinstance(each[0], Integral)
    return cast(list[Prompt], [each] if is_one_prompts_ids else each)


def each_conversation(messages: object) -> list[Conversation]:
    """Likewise, a list of conversations."""
    if _is_conversation(messages):
        return [cast(Conversation, messages)]
    if isinstance(messages, list | tuple) and all(map(_is_conversation, messages)):
        return list(messages)
    expected = "a list of {'role', 'content'} dicts, or a list of such lists"
    raise RequestError(f"messages must be {expected}", "messages")


def one_each(name: str, value: _T | Sequence[_T], num_prompts: int) -> Sequence[_T]:
    """An argument's value for each prompt, whether it gives one for all or one each."""
    if not isinstance(value, list | tuple):
        return [cast(_T, value)] * num_prompts
    if len(value) != num_prompts:
        raise RequestError(f"{name} has {len(value)} entries for {num_prompts} prompts", name)
    return value


def pooling_requests(
    prompts: PoolingPrompts,
    params: PoolingParams,
    lora_request: LoRAChoice | Sequence[LoRAChoice],
    request_ids: Iterator[str],
) -> list[Request]:
    """The requests of a call to `classify` or `embed`, whose prompts may be conversations."""
    each = [
        Chat(cast(Conversation, prompt), None, {}) if _is_conversation(prompt) else prompt
        for prompt in each_prompt([prompts] if _is_conversation(prompts) else prompts)
    ]
    each_lora: Sequence[LoRAChoice] = one_each("lora_request", lora_request, len(each))
    return [
        Request(next(request_ids), prompt, params, lora)
        for prompt, lora in zip(each, each_lora, strict=True)
    ]


def _is_conversation(value: object) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(message, Mapping) and "role" in message for message in value)
