"""Programs as files, and back. Loading traces nothing, and needs no Inductor pass or compiler."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from . import internals
from .cache import Files
from .program import BoundaryOp, Call, Program

_PLAN = "plan.json"


class Loaded(NamedTuple):
    """The programs of one cache entry."""

    programs: dict[str, Program]
    num_pieces: int
    fusions: dict[str, int]


def save(
    programs: Mapping[str, Sequence[Call]],
    pieces: Mapping[str, bytes],
    libraries: Mapping[str, bytes],
    fusions: Mapping[str, int],
) -> Files:
    plan = json.dumps({"programs": programs, "fusions": fusions}).encode()
    return {_PLAN: plan, **into_folder("pieces", pieces), **into_folder("libraries", libraries)}


def load(files: Files, boundary_ops: Mapping[str, BoundaryOp]) -> Loaded:
    with internals.using_libraries(from_folder("libraries", files)):
        pieces = {n: internals.load_piece(data) for n, data in from_folder("pieces", files).items()}
    plan = json.loads(files[_PLAN])
    programs = {
        name: Program([Call(*call) for call in calls], pieces, boundary_ops)
        for name, calls in plan["programs"].items()
    }
    return Loaded(programs, len(pieces), plan["fusions"])


def into_folder(folder: str, files: Mapping[str, bytes]) -> Files:
    return {f"{folder}/{name}": data for name, data in files.items()}


def from_folder(folder: str, files: Files) -> Files:
    prefix = f"{folder}/"
    return {name[len(prefix) :]: data for name, data in files.items() if name.startswith(prefix)}
