"""Programs as files, and back. Loading needs no Dynamo, no Inductor pass and no compiler."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from . import internals
from .cache import Files
from .program import Call, Program

_PLAN = "plan.json"


class Loaded(NamedTuple):
    programs: dict[str, Program]
    pieces: int
    fusions: dict[str, int]


def save(
    plans: Mapping[str, Sequence[Call]],
    pieces: Mapping[str, bytes],
    libraries: Mapping[str, bytes],
    fusions: Mapping[str, int],
) -> Files:
    return {
        _PLAN: json.dumps({"programs": plans, "fusions": fusions}).encode(),
        **{f"pieces/{name}": data for name, data in pieces.items()},
        **{f"libraries/{name}": data for name, data in libraries.items()},
    }


def load(files: Files) -> Loaded:
    with internals.using_libraries(under("libraries", files)):
        pieces = {name: internals.load_piece(data) for name, data in under("pieces", files).items()}
    plan = json.loads(files[_PLAN])
    programs = {
        name: Program([Call(*call) for call in calls], pieces)
        for name, calls in plan["programs"].items()
    }
    return Loaded(programs, len(pieces), plan["fusions"])


def under(folder: str, files: Files) -> Files:
    prefix = f"{folder}/"
    return {name[len(prefix) :]: data for name, data in files.items() if name.startswith(prefix)}
