"""`compiled-lora generate`: answer prompts with the base model and each adapter, in one batch."""

import argparse
import codecs
import contextlib
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

from tqdm import tqdm

from ..api.lora_request import LoRARequest
from ..api.outputs import CompletionOutput, RequestOutput
from ..api.request import Chat, Prompt, Request
from ..api.sampling_params import SamplingParams
from ..errors import ConfigError, RequestError, quote
from ..utils.strict_json import parse_json_line
from .adapter_flags import add_adapter_flags, parse_adapters
from .flags import Subcommands, add_engine_flags, start_llm
from .values import read_image

_BASE = "base"


class _Question(NamedTuple):
    """One prompt, for the base model or for one adapter."""

    prompt: str
    adapter: str


def register(commands: Subcommands) -> None:
    """Add the command and its flags."""
    text = "Answer with the base model and each adapter, in one batch."
    parser = commands.add_parser("generate", help=text, description=text)
    parser.set_defaults(run=run)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", action="append", metavar="TEXT", help="May be repeated.")
    source.add_argument(
        "--input",
        type=Path,
        metavar="FILE.jsonl",
        help='One {"prompt": TEXT} a line, with "adapter": NAME or null to ask only that one. '
        "The answers are printed as JSON lines.",
    )
    parser.add_argument(
        "--image",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="Goes ahead of every prompt or, with --raw, at its placeholder. May be repeated.",
    )
    add_adapter_flags(parser)
    parser.add_argument("--raw", action="store_true", help="Leave out the chat template.")
    parser.add_argument("--json", action="store_true", help="Print the answers as JSON lines.")
    parser.add_argument("--max-tokens", type=int, default=128, metavar="N", help="Default: 128.")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="X", help="Default: 0.")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="X", help="Default: 1.")
    add_engine_flags(parser)


def run(options: argparse.Namespace) -> None:
    adapters: dict[str, LoRARequest | None] = {_BASE: None}
    paths = parse_adapters(options.lora_modules, [_BASE])
    for lora_id, (name, path) in enumerate(paths.items(), 1):
        adapters[name] = LoRARequest(name, lora_id, path)
    params = SamplingParams(
        temperature=options.temperature, top_p=options.top_p, max_tokens=options.max_tokens
    )
    if options.input:
        questions = _read_questions(options.input, list(adapters))
    else:
        questions = [_Question(prompt, name) for prompt in options.prompt for name in adapters]
    images = list(map(read_image, options.image))
    requests = [
        Request(
            str(index),
            _prompt(question.prompt, images, is_raw=options.raw),
            params,
            adapters[question.adapter],
        )
        for index, question in enumerate(questions)
    ]
    show = _as_json if options.input or options.json else _as_text
    failures = []
    with start_llm(options) as llm:
        if not (options.raw or llm.get_tokenizer().chat_template):
            raise ConfigError(f"{options.model} has no chat template: pass --raw")
        with contextlib.closing(llm.llm_engine.run_to_completion(requests)) as ended:
            progress = tqdm(ended, total=len(questions), desc="Generating", disable=None)
            answers = _in_input_order(cast(Iterable[RequestOutput], progress))
            for answer, question in zip(answers, questions, strict=True):
                tqdm.write(show(question, answer))
                sys.stdout.flush()
                if answer.finish_reason == "error":
                    what = f"[{question.adapter}] failed on {quote(question.prompt)}"
                    failures.append(f"error: {what}: {answer.stop_reason}")
    if failures:
        sys.exit("\n".join(failures))


def _prompt(text: str, images: Sequence[bytes], *, is_raw: bool) -> Prompt | Chat:
    if is_raw:
        return {"prompt": text, "multi_modal_data": {"image": images}} if images else text
    parts = [{"type": "image", "image": image} for image in images]
    content = [*parts, {"type": "text", "text": text}] if images else text
    return Chat([{"role": "user", "content": content}], None, {})


def _in_input_order(ended: Iterable[RequestOutput]) -> Iterator[CompletionOutput]:
    """Each answer as soon as it and all before it have ended. A request's id is its index."""
    early: dict[int, CompletionOutput] = {}
    index = 0
    for output in ended:
        early[int(output.request_id)] = output.outputs[0]
        while index in early:
            yield early.pop(index)
            index += 1


def _as_json(question: _Question, answer: CompletionOutput) -> str:
    fields: dict[str, object] = {
        "prompt": question.prompt,
        "adapter": None if question.adapter == _BASE else question.adapter,
        "text": answer.text,
        "finish_reason": answer.finish_reason,
    }
    if answer.finish_reason == "error":
        fields["stop_reason"] = answer.stop_reason
    return json.dumps(fields)


def _as_text(question: _Question, answer: CompletionOutput) -> str:
    heading = f"\n> {question.prompt}\n" if question.adapter == _BASE else ""
    return f"{heading}[{question.adapter}] {answer.text}"


def _read_questions(path: Path, names: Sequence[str]) -> list[_Question]:
    questions = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            if data := line.removeprefix(codecs.BOM_UTF8).strip():
                questions += _parse_line(data, names)
        except ValueError as error:
            raise RequestError(f"{path}, line {number}: {error}") from error
    if not questions:
        raise RequestError(f"{path} holds no prompts")
    return questions


def _parse_line(line: bytes, names: Sequence[str]) -> list[_Question]:
    fields = parse_json_line(line)
    if not isinstance(prompt := fields.get("prompt"), str):
        raise RequestError('expected an object with text under "prompt"')
    if unknown := fields.keys() - {"prompt", "adapter"}:
        raise RequestError(f"fields that are not supported: {quote(sorted(unknown))}")
    prompt.encode()  # JSON can spell half of a surrogate pair, which is not text
    if "adapter" not in fields:
        return [_Question(prompt, name) for name in names]
    name = _BASE if fields["adapter"] is None else fields["adapter"]
    if not isinstance(name, str) or name not in names:
        raise RequestError(f"--lora-modules names no adapter {quote(name)}")
    return [_Question(prompt, name)]
