"""`compiled-lora bench`: load-test any OpenAI-compatible server."""

import argparse
import functools
import json
import os
import sys
from pathlib import Path

from ..errors import ConfigError
from ..utils.checks import Checker
from ..utils.imports import needing_extra
from .flags import Subcommands

_check = Checker(ConfigError)


def register(commands: Subcommands) -> None:
    """Add the command and its flags."""
    text = "Load-test an OpenAI-compatible server with streamed completions of random tokens."
    parser = commands.add_parser("bench", help=text, description=text)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add_lengths = functools.partial(add, type=int, nargs="+", metavar="N")
    add("--base-url", default="http://127.0.0.1:8000", help="Default: http://127.0.0.1:8000.")
    add("--api-key", help="Default: OPENAI_API_KEY, if set.")
    add("--models", nargs="+", metavar="NAME", help="Default: all that the server lists.")
    add("--zipf", action="store_true", help="Draw models by Zipf's law, not evenly.")
    add("--num-prompts", type=int, default=128, metavar="N", help="Default: 128.")
    add("--request-rate", type=float, metavar="X", help="Poisson, a second. Default: all at once.")
    add_lengths("--input-len", default=[256], help="One length, or the least and most.")
    add_lengths("--output-len", default=[128], help="Likewise.")
    add("--vocab-size", type=int, default=30_000, metavar="N", help="Token ids stay below this.")
    add("--seed", type=int, default=0, metavar="N")
    add("--json", type=Path, metavar="FILE", help="Save the summary and every request.")
    add("--plot", type=Path, metavar="FILE", help="Draw the requests' timeline.")


def run(options: argparse.Namespace) -> None:
    _check.integer("--num-prompts", options.num_prompts, 1)
    _check.integer("--vocab-size", options.vocab_size, 1)
    if options.request_rate is not None:
        _check.number("--request-rate", options.request_rate, 1e-6)
    for flag, lengths in (("--input-len", options.input_len), ("--output-len", options.output_len)):
        if len(lengths) > 2 or not 0 < lengths[0] <= lengths[-1]:
            raise ConfigError(f"{flag} takes one positive length, or the least and the most")
    with needing_extra("serve"):
        from . import load_test

        if options.plot:
            import matplotlib  # noqa: F401 (missed now, not after the run)
    traffic = load_test.Traffic(
        requests=options.num_prompts,
        rate=options.request_rate,
        input_tokens=(options.input_len[0], options.input_len[-1]),
        output_tokens=(options.output_len[0], options.output_len[-1]),
        vocab_size=options.vocab_size,
        zipf=options.zipf,
        seed=options.seed,
    )
    key = options.api_key or os.environ.get("OPENAI_API_KEY")
    records = load_test.run(
        options.base_url, key, lambda listed: traffic.plan(options.models or listed)
    )
    summary = load_test.summarise(records)
    for name, value in summary.items():
        print(f"{name:32} {value:12,.2f}")
    if options.json:
        requests = [vars(record) for record in records]
        options.json.write_text(json.dumps({"summary": summary, "requests": requests}))
    if options.plot:
        load_test.plot(records, options.plot)
    if errors := [record.error for record in records if record.error]:
        sys.exit(f"error: {len(errors)} requests failed, the first with: {errors[0]}")
