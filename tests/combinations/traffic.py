"""Random requests, with aborts, reloads and sleep between the steps that answer them."""

import collections
import dataclasses
import itertools
import random
from typing import NamedTuple

from compiled_lora import LoRAMix, LoRARequest, SamplingParams
from tests.combinations.bases import INVOCATION
from tests.images.vision import photo, user
from tests.models import make_peft_model

MAX_MODEL_LEN = 256
_ORDINARY_TOKENS = range(10, 250)
_MIXABLE = ("plain", "rslora")


class Sent(NamedTuple):
    """A request, with what it takes to answer it again."""

    prompt: dict
    params: SamplingParams
    saved: LoRARequest | LoRAMix | None
    """Its adapters as they were when it was sent, in files that do not change."""
    chat: list | None


class Traffic:
    """Drives one engine. `ended` then has each request that was not aborted, with its output."""

    def __init__(self, case, llm, reference, kinds, folder):
        self.ended = []
        self.events = collections.Counter()
        self._rng = random.Random(f"traffic {case.seed}")
        self._llm, self._engine = llm, llm.llm_engine
        self._reference, self._folder = reference, folder
        others = self._rng.sample(sorted(kinds.keys() - {*_MIXABLE}), 3)
        self._kinds = {name: kinds[name] for name in (*_MIXABLE, *others)}
        self._served, self._saved, self._open = {}, {}, {}
        self._numbers = itertools.count(100)
        self._shared_prefix = self._tokens(140)

    def run(self, num_requests=12):
        for name in self._kinds:
            self._load(name)
        # Each is about to need a second page.
        for _ in range(5):
            self._submit({"prompt_token_ids": self._tokens(61)}, self._params(), "plain")
        rest = [self._abort, self._reload, self._remove, self._sleep, self._reset_prefix_cache]
        actions = [self._send] * num_requests + [self._abort, self._reload, *rest]
        self._rng.shuffle(actions)
        self._step(8)
        for action in actions:
            if not self._open:
                self._send()
            action()
            self.events[action.__name__] += 1
            self._step(self._rng.choice([0, 1, 1, 2, 4]))
        for _ in range(2000):
            self._step(self._engine.has_unfinished_requests())
        assert not self._open

    def _step(self, count):
        for _ in range(count):
            for output in self._engine.step():
                sent = self._open[output.request_id]  # so an aborted one gives nothing more
                if output.finished:
                    del self._open[output.request_id]
                    self.ended.append((sent, output))

    def _load(self, name):
        """Train an adapter afresh, and give it to the engine from its files or from memory."""
        number, settings = next(self._numbers), self._kinds[name]
        trained = make_peft_model(self._reference.base, number, 0.03, **settings)
        folder = self._folder / str(number)
        trained.save_pretrained(folder, save_embedding_layers="vocab" in settings)
        self._saved[name] = LoRARequest(name, number, folder)
        lora_id = list(self._kinds).index(name) + 1
        request = LoRARequest(name, lora_id, folder, load_inplace=True)
        if self._rng.random() < 0.5:
            request = LoRARequest.from_peft(name, lora_id, trained, load_inplace=True)
        self._engine.add_lora(request)
        self._served[name] = dataclasses.replace(request, load_inplace=False)

    def _send(self):
        rng = self._rng
        name = rng.choice([*self._kinds, "mix", None])
        if self._reference.processor and rng.random() < 0.6:
            images = [photo(rng.randrange(3), 96, 72) for _ in range(rng.randint(1, 2))]
            parts = [part for image in images for part in (image, "?" * rng.randint(1, 9))]
            chat = [user("Look. " * rng.choice([0, 11]), *parts)]
            text = self._reference.processor.apply_chat_template(chat, add_generation_prompt=True)
            prompt = {"prompt": text, "multi_modal_data": {"image": images}}
            self._submit(prompt, self._params(), name, chat)
            return
        tokens = self._shared_prefix[: rng.choice([0, 64, 70, 140])]
        tokens += INVOCATION * (name == "activated") + self._tokens(rng.choice([1, 2, 20, 55]))
        if name == "added tokens":
            tokens.append(self._kinds[name]["vocab"] - 1)
        self._submit({"prompt_token_ids": tokens}, self._params(), name)

    def _submit(self, prompt, params, name, chat=None):
        def choose(adapters):
            if name == "mix":
                return LoRAMix(zip(map(adapters.get, _MIXABLE), (0.7, -1.5), strict=True))
            return adapters.get(name)

        request_id = str(next(self._numbers))
        self._engine.add_request(request_id, prompt, params, lora_request=choose(self._served))
        self._open[request_id] = Sent(prompt, params, choose(self._saved), chat)

    def _params(self):
        rng = self._rng
        sampling = rng.choice(
            [
                {"temperature": 0},
                {"temperature": 0, "prompt_logprobs": 1},
                {"seed": rng.randrange(1000), "n": 2},
                {"seed": rng.randrange(1000), "top_p": 0.9, "repetition_penalty": 1.2},
            ]
        )
        # The oracle reads an answer as a prompt, where an image's token needs an image.
        allowed = _ORDINARY_TOKENS if self._reference.processor else None
        return SamplingParams(
            max_tokens=rng.randint(6, 16),
            ignore_eos=True,
            logprobs=3,
            detokenize=False,
            allowed_token_ids=allowed,
            **sampling,
        )

    def _tokens(self, count):
        return self._rng.choices(_ORDINARY_TOKENS, k=count)

    def _abort(self):
        request_id = self._rng.choice(list(self._open))
        self._engine.abort_request(request_id)
        del self._open[request_id]

    def _in_use(self):
        """The name of an adapter, which an open request uses if any does."""
        used = [sent.saved for sent in self._open.values()]
        names = [name for name, saved in self._saved.items() if saved in used]
        return self._rng.choice(names or list(self._kinds))

    def _reload(self):
        self._load(self._in_use())

    def _remove(self):
        """Its next request loads it again."""
        self._engine.remove_lora(self._served[self._in_use()].lora_int_id)

    def _sleep(self):
        self._llm.sleep()
        self._load("plain")
        self._llm.wake_up(["weights"])
        self._llm.wake_up(["kv_cache"])

    def _reset_prefix_cache(self):
        self._llm.reset_prefix_cache()
