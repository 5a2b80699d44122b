"""Reads the arguments of Python's calls that take one prompt or several."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import TypeAlias, TypeVar, cast

from ..errors import RequestError
from ..utils.plural import counted
from .lora_request import LoRAChoice
from .pooling_params import PoolingParams
from .request import Chat, Conversation, Prompt, Request
from .sampling_params import SamplingParams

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


def each_pooling_prompt(prompts: PoolingPrompts) -> list[Prompt | Chat]:
    """Likewise for `classify` and `embed`, whose prompts may be conversations."""
    return [
        Chat(cast(Conversation, prompt), None, {}) if _is_conversation(prompt) else prompt
        for prompt in each_prompt([prompts] if _is_conversation(prompts) else prompts)
    ]


def requests_for(
    prompts: Sequence[Prompt | Chat],
    params: SamplingParams | Sequence[SamplingParams] | PoolingParams,
    lora_request: LoRAChoice | Sequence[LoRAChoice],
    request_ids: Iterator[str],
) -> list[Request]:
    """A request for each prompt. Parameters and adapters are one for all, or one each."""
    each_params: Sequence[SamplingParams | PoolingParams]
    each_params = _one_each("sampling_params", params, len(prompts))
    each_lora: Sequence[LoRAChoice] = _one_each("lora_request", lora_request, len(prompts))
    return [
        Request(next(request_ids), prompt, own_params, lora)
        for prompt, own_params, lora in zip(prompts, each_params, each_lora, strict=True)
    ]


def _one_each(name: str, value: _T | Sequence[_T], num_prompts: int) -> Sequence[_T]:
    if not isinstance(value, list | tuple):
        return [cast(_T, value)] * num_prompts
    if len(value) != num_prompts:
        entries = counted(len(value), "entry", "entries")
        raise RequestError(f"{name} has {entries} for {counted(num_prompts, 'prompt')}", name)
    return value


def _is_conversation(value: object) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(message, Mapping) and "role" in message for message in value)
