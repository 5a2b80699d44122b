"""Makes every rank run the plans that rank 0 is given."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from .. import collector
from ..ranks.group import Group
from ..step import Pending, Placement, Plan, Result, Sample, Upload
from .runner import Runner


class _Watched(NamedTuple):
    launched: Pending
    group: Group

    def result(self) -> Result:
        with self.group.waiting():
            return self.launched.result()


def lead(runner: Runner, group: Group, plan: Plan) -> Pending:
    """`Runner.launch` on every rank. An upload's values are the ranks' shares, end to end."""
    with group.waiting():
        # The others run the head for their share of the logits, and are told the tokens.
        message = _with_placements(plan, lambda placement: placement.start)
        brief = {
            "samples": [sample.row for sample in plan.samples],
            "uploads": [(adapter, start) for adapter, start, _ in plan.uploads],
        }
        group.send(dataclasses.replace(message, **brief))  # type: ignore[arg-type]
        uploads = []
        for upload in plan.uploads:
            shares = upload.values.chunk(group.size)
            group.scatter(torch.empty_like(shares[0]), shares)
            uploads.append(upload._replace(values=shares[0]))
        return _Watched(runner.launch(dataclasses.replace(plan, uploads=uploads)), group)


def follow(runner: Runner, group: Group) -> None:
    """Until rank 0 sends None."""
    pool, placed = runner.pool.tiles, dict[int, Placement]()
    while True:
        with collector.paused():
            if not (message := group.receive()):
                return
            uploads = []
            for adapter, start in message.uploads:
                values = torch.empty(adapter.size, dtype=pool.dtype, pin_memory=pool.is_cuda)
                group.scatter(values)
                uploads.append(Upload(adapter, start, values))
                placed = _with_newcomer(placed.values(), Placement(adapter, start))
            samples = [Sample(row) for row in message.samples]
            plan = _with_placements(message, placed.__getitem__)
            runner.launch(dataclasses.replace(plan, samples=samples, uploads=uploads))


def _with_placements(plan: Plan, change: Callable[[Any], Any]) -> Plan:
    """An adapter is sent once, with its upload, and is known by its start from then on."""
    edits = [e._replace(adapters=[(change(p), s) for p, s in e.adapters]) for e in plan.edits]
    return dataclasses.replace(plan, adapters=[change(p) for p in plan.adapters], edits=edits)


def _with_newcomer(placed: Iterable[Placement], new: Placement) -> dict[int, Placement]:
    end = new.start + new.adapter.size
    intact = (p for p in placed if p.start >= end or p.start + p.adapter.size <= new.start)
    return {placement.start: placement for placement in (*intact, new)}
