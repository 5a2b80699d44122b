"""`compiled-lora verify`: is an adapter really applied?"""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path

from ..api.lora_request import LoRARequest
from .flags import Subcommands, add_engine_flags, engine_settings
from .values import read_image


def register(commands: Subcommands) -> None:
    """Add the command and its flags."""
    text = "Compare an adapter's output with PEFT's and with the base model's."
    ending = " Exits with 1 on a mismatch, or if the adapter has no effect."
    parser = commands.add_parser("verify", help=text, description=text + ending)
    parser.set_defaults(run=run)
    add_engine_flags(parser)
    parser.add_argument("adapter", metavar="ADAPTER", help="A folder, a Hub id or a URL.")
    parser.add_argument("--prompt", metavar="TEXT", help="The text to compare on.")
    parser.add_argument(
        "--image", type=Path, metavar="FILE", help="An image to put ahead of that text."
    )
    parser.add_argument("--all-tensors", action="store_true", help="List each, not each kind.")


def run(options: argparse.Namespace) -> None:
    from .peft_comparison import verify

    lora = LoRARequest("adapter", 1, options.adapter)
    image = options.image and read_image(options.image)
    verdict = verify(options.model, engine_settings(options), lora, options.prompt, image)
    print("It holds", "; ".join(verdict.holds), "\n")
    lines = [f"{key} -> {place}" for key, place in sorted(verdict.destinations.items())]
    if not options.all_tensors:
        lines = [re.sub(r"\.\d+(?=\.)", ".*", line) for line in lines]
    for line, count in Counter(lines).items():
        print(f"{count:6} {line}")
    print(f"\nLargest difference in {verdict.quantity}:")
    print(f"  from PEFT in float32   {verdict.from_peft:.2e} (at most {verdict.allowed:.2e})")
    print(f"  from the base model    {verdict.from_base:.2e}\n")
    if verdict.bound:
        print(f"The bound is twice the difference of {verdict.bound}.\n")
    if verdict.needs_image:
        print("NOT COMPARED: its tensors for the vision tower. Pass --image for those.")
    if verdict.base_mismatch:
        print(f"OTHER BASE: {verdict.base_mismatch}.")
    if not verdict.matches:
        print("MISMATCH: the output differs from PEFT's.")
    elif verdict.is_lost_in_rounding:
        print("NO EFFECT: it changes the output by less than the engine's rounding does.")
    elif not verdict.has_effect:
        print("NO EFFECT: the output is the base model's. Was it saved before it was trained?")
    else:
        print("OK: the adapter is applied, with PEFT's numbers.")
        return
    sys.exit(1)
