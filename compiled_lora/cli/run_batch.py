"""`compiled-lora run-batch`: answer a file of requests in OpenAI's batch format."""

import argparse

from .flags import Subcommands
from .serving_flags import add_serving_flags


def register(commands: Subcommands) -> None:
    """Add the command and its flags."""
    text = "Answer a file of requests in OpenAI's batch format. Run it again to resume."
    parser: argparse.ArgumentParser = commands.add_parser("run-batch", help=text, description=text)
    parser.add_argument("-i", "--input-file", required=True, metavar="IN.jsonl")
    parser.add_argument("-o", "--output-file", required=True, metavar="OUT.jsonl")
    add_serving_flags(parser)
