"""The offline interface: hand in a batch of prompts, and wait for all the answers."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

from tqdm import tqdm

from .api.config import EngineConfig
from .api.lora_request import LoRAChoice
from .api.outputs import (
    AnyRequestOutput,
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    RequestOutput,
)
from .api.pooling_params import PoolingParams, PoolingType
from .api.prompt_lists import (
    PoolingPrompts,
    each_conversation,
    each_pooling_prompt,
    each_prompt,
    requests_for,
)
from .api.request import Chat, Conversation, Prompt
from .api.sampling_params import SamplingParams
from .api.stats import Acceptance, CompileStats
from .engine.llm_engine import LLMEngine
from .engine.start import start_core
from .engine.suspension import PauseMode
from .errors import RequestError, quote
from .utils import cuda_driver

if TYPE_CHECKING:
    from .model.hf.tokenizer import Tokenizer


class LLM:
    """A model that serves any number of LoRA adapters. docs/api.md lists the settings."""

    def __init__(self, model: str | os.PathLike[str], **settings: object) -> None:
        self.compile_stats = CompileStats()
        config = EngineConfig.from_arguments(model, settings)
        # Other work on the GPU may run beside our steps, and its waits would break a capture.
        core = start_core(config, self.compile_stats, defers_graphs=not cuda_driver.is_in_use())
        self._engine: LLMEngine | None = LLMEngine(core)
        self._request_ids = map(str, itertools.count())
        self._lock = threading.Lock()

    @property
    def llm_engine(self) -> LLMEngine:
        """The engine, to step it yourself or to manage its adapters."""
        if self._engine is None:
            raise RequestError("this LLM is closed")
        return self._engine

    @property
    def speculation_stats(self) -> dict[str | None, Acceptance]:
        """What came of the drafts of ended requests, by adapter name; None is the base model."""
        return dict(self.llm_engine.core.acceptance)

    def get_tokenizer(self) -> "Tokenizer":
        return self.llm_engine.core.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """What `generate` and `chat` use if they are given none."""
        defaults: Mapping[str, Any] = self.llm_engine.core.sampling_defaults
        return SamplingParams(**defaults)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        lora_request: LoRAChoice | Sequence[LoRAChoice] = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answer prompts in one batch. Parameters and adapters are one for all, or one each."""
        return self._answer(each_prompt(prompts), sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        lora_request: LoRAChoice | Sequence[LoRAChoice] = None,
        use_tqdm: bool = True,
        chat_template: str | os.PathLike[str] | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        tools: Sequence[Mapping[str, object] | Callable[..., object]] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or a list of them, through the chat template."""
        template_kwargs = chat_template_kwargs or {}
        if not isinstance(template_kwargs, Mapping):
            message = f"chat_template_kwargs must be a dict, not {quote(template_kwargs)}"
            raise RequestError(message, "chat_template_kwargs")
        given = {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        variables = {**template_kwargs, **{k: v for k, v in given.items() if v is not None}}
        chats = [Chat(each, chat_template, variables) for each in each_conversation(messages)]
        return self._answer(chats, sampling_params, lora_request, use_tqdm)

    def classify(
        self,
        prompts: PoolingPrompts,
        *,
        lora_request: LoRAChoice | Sequence[LoRAChoice] = None,
        use_tqdm: bool = True,
    ) -> list[ClassificationRequestOutput]:
        """Score prompts or conversations in one batch, each with its adapter's own head."""
        params = PoolingParams("classify")
        outputs = self._run(
            each_pooling_prompt(prompts), params, lora_request, "Classifying", use_tqdm
        )
        return cast(list[ClassificationRequestOutput], outputs)

    def embed(
        self,
        prompts: PoolingPrompts,
        *,
        lora_request: LoRAChoice | Sequence[LoRAChoice] = None,
        pooling: PoolingType = "last",
        normalize: bool = True,
        use_tqdm: bool = True,
    ) -> list[EmbeddingRequestOutput]:
        """Give each prompt its last token's final hidden state, or the mean of all its tokens'."""
        params = PoolingParams("embed", pooling, normalize)
        outputs = self._run(
            each_pooling_prompt(prompts), params, lora_request, "Embedding", use_tqdm
        )
        return cast(list[EmbeddingRequestOutput], outputs)

    def sleep(self, level: int = 1, mode: PauseMode = "keep") -> None:
        """Free the device's memory, and keep the weights on the host. Twice is harmless."""
        with self._lock:
            self.llm_engine.sleep(level, mode)

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """Take the memory back: all of it, or its "weights" or its "kv_cache"."""
        with self._lock:
            self.llm_engine.wake_up(tags)

    def is_sleeping(self) -> bool:
        """Whether any of the memory has yet to be taken back."""
        return self.llm_engine.is_sleeping()

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. Returns True, since it always can."""
        with self._lock:
            return self.llm_engine.reset_prefix_cache()

    def close(self) -> None:
        """Free the model's memory. Closing twice is harmless."""
        with self._lock:
            engine = self._engine
            self._engine = None
            if engine is not None:
                engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(
        self,
        prompts: Sequence[Prompt | Chat],
        params: SamplingParams | Sequence[SamplingParams] | None,
        lora_request: LoRAChoice | Sequence[LoRAChoice],
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        params = self.get_default_sampling_params() if params is None else params
        outputs = self._run(prompts, params, lora_request, "Generating", use_tqdm)
        return cast(list[RequestOutput], outputs)

    def _run(
        self,
        prompts: Sequence[Prompt | Chat],
        params: SamplingParams | Sequence[SamplingParams] | PoolingParams,
        lora_request: LoRAChoice | Sequence[LoRAChoice],
        activity: str,
        use_tqdm: bool,
    ) -> list[AnyRequestOutput]:
        requests = requests_for(prompts, params, lora_request, self._request_ids)
        with self._lock, contextlib.closing(self.llm_engine.run_to_completion(requests)) as ended:
            progress = tqdm(ended, total=len(requests), desc=activity, disable=not use_tqdm)
            outputs = {output.request_id: output for output in progress}
        return [outputs[request.request_id] for request in requests]
