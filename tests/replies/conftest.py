import json
import random

import pytest

from compiled_lora.engine.constraints import Constraints
from compiled_lora.engine.images import NoImages
from compiled_lora.engine.prompts import PromptTokenizer
from compiled_lora.engine.vocabulary import Vocabulary
from compiled_lora.replies.parser import ReplyParser
from compiled_lora.replies.parts import Content, Reasoning, ToolCall
from compiled_lora.server.config import ServingConfig
from compiled_lora.server.protocols.config import ProtocolConfig
from compiled_lora.server.protocols.generation import Served
from compiled_lora.server.protocols.routes import JOB_ROUTES
from tests.replies.families import real_template, tokenizer_with_markers
from tests.tiny_tokenizers import byte_level

QUESTION = [{"role": "user", "content": "Well?"}]
CLOSINGS = [*'"}],', "</think>", "[/THINK]", "<channel|>", "<|end|><|start|>assistant", '<|"|>']
CLOSINGS += ["\n</parameter>", "</s>"]


class Prepared:
    """A conversation's request, as far as it gets without a model."""

    def __init__(self, job, prompt, vocabulary, constraints):
        self.prompt, self.tokenizer = prompt, vocabulary.tokenizer
        eos = frozenset([self.tokenizer.eos_token_id])
        self.grammar = lambda: constraints.for_answers(job.params, prompt.reply, vocabulary, eos)[0]

    def parse(self, text):
        """Its reasoning, content and calls, which must not depend on how the text is cut up."""
        whole, by_character = self._parse([text]), self._parse(text)
        assert whole == by_character == self._parse(text[i : i + 5] for i in range(0, len(text), 5))
        return whole

    def allows(self, text):
        grammar = self.grammar()
        for token in [*self.tokenizer.encode(text), self.tokenizer.eos_token_id]:
            (mask,) = grammar.bitmasks()
            if mask and not int.from_bytes(mask, "little") >> token & 1:
                return False
            assert grammar.accept(token) is None
        return True

    def random_reply(self, seed):
        """One that its grammar allows. It leans to what closes things, and so ends."""
        grammar, rng, token_ids = self.grammar(), random.Random(seed), []
        pieces = [[token] for token in range(len(self.tokenizer))]
        pieces += map(self.tokenizer.encode, CLOSINGS * 20)
        while self.tokenizer.eos_token_id not in token_ids[-1:]:
            mask = int.from_bytes(grammar.bitmasks()[0], "little")
            piece = rng.choice([piece for piece in pieces if mask >> piece[0] & 1])
            for token in piece[: max(len(grammar.bitmasks(piece)) - 1, 1)]:
                assert grammar.accept(token) is None
                token_ids.append(token)
            assert len(token_ids) < 5000
        return self.tokenizer.decode(token_ids[:-1])

    def _parse(self, pieces):
        parser = ReplyParser(self.prompt.reply)
        parts = [part for piece in pieces for part in parser.feed(piece)] + parser.finish()
        reasoning, content = (
            "".join(p.text for p in parts if type(p) is kind) for kind in (Reasoning, Content)
        )
        return (
            reasoning,
            content,
            [(p.name, json.loads(p.arguments)) for p in parts if type(p) is ToolCall],
        )


@pytest.fixture(scope="package")
def prepare():
    """prepare(family, **body). `flags` are the server's, and `saved` is a response template.

    A body with `input` is for Responses, and one with `system` for Messages.
    """
    prompts, constraints = PromptTokenizer(2**16, NoImages("it has no vision tower")), Constraints()
    tokenizers = {True: tokenizer_with_markers(), False: byte_level()}

    def build(family, flags=None, saved=None, has_markers=True, is_adapters=False, **body):
        tokenizer = tokenizers[has_markers]
        tokenizer.chat_template = family if "{" in family else real_template(family)
        tokenizer.response_template = saved
        config = ServingConfig("m", {}, ["m"], {}, protocol=ProtocolConfig(**flags or {}))
        route = "responses" if "input" in body else "chat/completions"
        route = "messages" if "system" in body else route
        body = body if "input" in body else {"messages": QUESTION, "max_tokens": 999} | body
        request = JOB_ROUTES[f"/v1/{route}"].parse(json.dumps(body).encode())
        job = request.job(Served(config))
        vocabulary = Vocabulary(len(tokenizer), tokenizer, is_adapters)
        return Prepared(job, prompts.tokenize(job.prompts[0], vocabulary), vocabulary, constraints)

    yield build
    prompts.chats.sandbox.close()
    constraints.close()
