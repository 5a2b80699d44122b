"""The offline interface."""

import itertools
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

from tqdm import tqdm

from .config import EngineConfig
from .outputs import RequestOutput
from .quick_start import gpu_waking, importing_the_engine
from .request import Adapters, Chat, Prompt, Request, SamplingParams
from .stats import Acceptance, CompileStats

if TYPE_CHECKING:
    from .engine import Engine

Conversation: TypeAlias = Sequence[Mapping[str, Any]]
_T = TypeVar("_T")


def start_engine(config: EngineConfig, stats: CompileStats) -> "Engine":
    """torch and transformers are imported here, so that the GPU can start up meanwhile."""
    with gpu_waking("cpu" if config.torchrun_rank else config.device):
        with stats.phase("import"), importing_the_engine():
            from .engine import Engine
        return Engine(config, stats)


class LLM:
    """A model that serves any number of LoRA adapters. docs/api.md lists the settings."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self.compile_stats = CompileStats()
        self._engine: Engine | None = start_engine(
            EngineConfig.from_arguments(model, settings), self.compile_stats
        )
        self._request_ids = map(str, itertools.count())
        self._lock = threading.Lock()

    @property
    def llm_engine(self) -> "Engine":
        if self._engine is None:
            raise ValueError("this LLM is closed")
        return self._engine

    @property
    def speculation_stats(self) -> dict[str | None, Acceptance]:
        """What came of the drafts of ended requests, by adapter name; None is the base model."""
        return dict(self.llm_engine._acceptance)

    def get_tokenizer(self) -> Any:
        return self.llm_engine._intake.require_tokenizer("get_tokenizer")

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        lora_request: Adapters | Sequence[Adapters] = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answer prompts in one batch. Parameters and adapters are one for all, or one each."""
        is_one = isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable)
        each: list[Any] = [prompts] if is_one else list(prompts)
        return self._answer(each, sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        lora_request: Adapters | Sequence[Adapters] = None,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or a list of them, through the chat template."""
        if not isinstance(options := chat_template_kwargs or {}, Mapping):
            raise ValueError(f"chat_template_kwargs must be a dict, not {options!r}")
        chats = [Chat(each, chat_template, options) for each in _conversations(messages)]
        return self._answer(chats, sampling_params, lora_request, use_tqdm)

    def close(self) -> None:
        """Free the model's memory. Closing twice is harmless."""
        with self._lock:
            engine, self._engine = self._engine, None
            if engine is not None:
                engine._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(
        self, prompts: Sequence[Prompt | Chat], params: Any, adapters: Any, use_tqdm: bool
    ) -> list[RequestOutput]:
        params = SamplingParams() if params is None else params
        requests = [
            Request(next(self._request_ids), *parts)
            for parts in zip(
                prompts,
                _one_each("sampling_params", params, len(prompts)),
                _one_each("lora_request", adapters, len(prompts)),
                strict=True,
            )
        ]
        with self._lock:
            return self._run(requests, use_tqdm)

    def _run(self, requests: Sequence[Request], use_tqdm: bool) -> list[RequestOutput]:
        engine = self.llm_engine
        if engine.has_unfinished_requests():
            raise ValueError("requests added through llm_engine must end before generate is called")
        outputs = {}
        try:
            engine._submit(requests)
            with tqdm(total=len(requests), desc="Generating", disable=not use_tqdm) as progress:
                while engine.has_unfinished_requests():
                    for generation in engine._advance():
                        if generation.finished:
                            outputs[generation.request_id] = generation.output()
                            progress.update()
        finally:
            engine.abort_request(request.request_id for request in requests)
        return [outputs[request.request_id] for request in requests]


def _one_each(name: str, value: _T | Sequence[_T], count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries for {count} prompts")
    return value


def _conversations(messages: Any) -> list[Conversation]:
    def is_conversation(value: object) -> bool:
        is_filled = isinstance(value, list | tuple) and len(value) > 0
        return is_filled and all(isinstance(m, Mapping) and "role" in m for m in value)  # type: ignore[attr-defined]

    if is_conversation(messages):
        return [messages]
    if isinstance(messages, list | tuple) and all(map(is_conversation, messages)):
        return list(messages)
    raise ValueError(
        "messages must be a list of {'role', 'content'} dicts, or a list of such lists"
    )
