"""What an adapter does to the embedding and the head: rows of its own, and LoRA on either."""

from typing import Final, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..targets import Site, Targets
from .deltas import Deltas, Pair, differing_rows, dora_gain
from .keys import Entry, Ledger, Sorted
from .pairs import read_pair
from .settings import Settings

MAX_ADDED_TOKENS: Final = 2**18


class _Table(NamedTuple):
    """An embedding or a head as the adapter has it: the model's, but for these rows."""

    size: int
    ids: Tensor
    """Rising."""
    rows: Tensor
    whole: Tensor
    """The saved weight, or else the model's."""


def take_vocabulary(
    found: Sorted, settings: Settings, targets: Targets, ledger: Ledger
) -> tuple[Deltas, Pair | None]:
    """Takes their tensors out of `found`. The pair is the head's LoRA on the model's own tokens."""
    embedding, head = _tables(found, settings, targets, ledger)
    # When a vocabulary was cut short, PEFT may save just one of the two.
    size = min(embedding.size, head.size)
    embedding, head = (
        t._replace(size=size) if t.size > size and _is_models(t, targets) else t
        for t in (embedding, head)
    )
    deltas = Deltas(embedding.size)
    if embedding.size != head.size:
        ledger.fault(
            "an embedding and a head of different sizes: put both in modules_to_save",
            f"{embedding.size} tokens against {head.size}",
        )
    for name, site, table in (
        ("embedding", targets.embedding, embedding),
        ("head", targets.head, head),
    ):
        if len(table.ids):
            deltas.blocks |= {f"{name}.ids": table.ids.int(), f"{name}.rows": table.rows}
        if len(table.ids) or table.size != len(site.weight):
            deltas.replaced.add(site.name)

    if pair := _take_pair(found, targets.embedding, embedding.size, settings, targets, ledger):
        deltas.adapted.add(targets.embedding.name)
        deltas.blocks |= {"embedding.a": pair.a.T, "embedding.b": pair.b.float() * pair.scale}
        if pair.magnitude is not None:
            deltas.blocks["embedding.gain"] = dora_gain(embedding.whole[: embedding.size].T, pair)
    pair = _take_pair(found, targets.head, head.size, settings, targets, ledger)
    bias = _take_head_bias(found, targets, head.size, ledger)
    if len(head.ids) and not ledger.faults:
        deltas.blocks |= _merged_rows(head, bias, pair)
    if pair:
        # A token that the adapter lacks is masked later, so any row serves for it.
        pair = pair.rows(torch.arange(len(targets.head.weight)).clamp(max=head.size - 1))
    return deltas, pair


def _is_models(table: _Table, targets: Targets) -> bool:
    return not len(table.ids) and table.size == len(targets.head.weight)


def _take(group: dict[str, Entry], name: str, suffix: str, targets: Targets) -> Entry | None:
    known = (key for key in group if name in (key + suffix, targets.rename(key + suffix)))
    return group.pop(next(known, ""), None)


def _tables(found: Sorted, settings: Settings, targets: Targets, ledger: Ledger) -> list[_Table]:
    sites = (targets.embedding, targets.head)
    own = [_take(found.own_copies, site.name, "", targets) for site in sites]
    base = [_take(found.base_copies, site.name, "", targets) for site in sites]
    trained = [_take(found.token_rows, site.name, ".weight", targets) for site in sites]
    for entry in filter(None, base):
        ledger.placed[entry.key] = "superseded by another copy of the same weight"
    if targets.tied:
        base = [base[1] or base[0]] * 2
        if settings.tie_weights:
            own[1] = own[1] or own[0]
    ids = [settings.token_indices_of(site.name, targets.tied or site is sites[0]) for site in sites]
    if targets.tied and trained[0] and not trained[1] and not own[1]:
        trained[1], ids[1] = trained[0], ids[0]
    return [
        _with_trained_rows(_saved(site, own[i] or base[i], ledger), trained[i], ids[i], ledger)
        for i, site in enumerate(sites)
    ]


def _saved(site: Site, entry: Entry | None, ledger: Ledger) -> _Table:
    tokens, width = site.weight.shape
    size = len(entry.tensor) if entry and entry.tensor.dim() == 2 else tokens
    if entry is None or not ledger.fits(entry, min(size, tokens + MAX_ADDED_TOKENS) or 1, width):
        return _Table(tokens, torch.arange(0), torch.empty(0, width), site.weight)
    ids = differing_rows(entry.tensor, site.weight)
    is_copy = not len(ids) and size == tokens
    ledger.placed[entry.key] = (
        "dropped: it equals the base model's" if is_copy else "rows of the adapter's own vocabulary"
    )
    return _Table(size, ids, entry.tensor if len(ids) == size else entry.tensor[ids], entry.tensor)


def _with_trained_rows(
    table: _Table, entry: Entry | None, ids: list[int], ledger: Ledger
) -> _Table:
    if entry is None or not ledger.fits(entry, len(ids), table.rows.shape[1]):
        return table
    added = sorted({token for token in ids if token >= table.size})
    if len(set(ids)) < len(ids) or added != list(range(table.size, table.size + len(added))):
        ledger.fault(
            "trainable_token_indices that repeat, or leave new tokens without a row: "
            "save it with save_embedding_layers=True",
            entry.key,
        )
        return table
    ledger.placed[entry.key] = "rows of the adapter's own vocabulary"
    trained = torch.tensor(ids, dtype=torch.int64)
    kept = ~torch.isin(table.ids, trained)
    all_ids, order = torch.cat([table.ids[kept], trained]).sort()
    rows = torch.cat([table.rows[kept].float(), entry.tensor.float()])[order]
    return _Table(table.size + len(added), all_ids, rows, table.whole)


def _take_pair(
    found: Sorted, site: Site, size: int, settings: Settings, targets: Targets, ledger: Ledger
) -> Pair | None:
    # Neither lies inside a layer, and renaming every expert's name would be slow.
    outer = (module for module, _ in found.lora if module.count(".") < 3)
    known = (m for m in outer if site.name in (f"{m}.weight", targets.rename(f"{m}.weight")))
    if (module := next(known, "")) == "" or (roles := found.lora.pop((module, 0), None)) is None:
        return None
    is_head, width = site is targets.head, site.weight.shape[1]
    ledger.placed |= {entry.key: f"LoRA on {site.name}" for entry in roles.values()}
    shape = (size, width, None) if is_head else (width, size, None)
    return read_pair(roles, module, shape, settings, ledger, may_have_bias=is_head)


def _take_head_bias(found: Sorted, targets: Targets, size: int, ledger: Ledger) -> Tensor | None:
    """The bias for all of the adapter's tokens. `found` keeps it for the model's own."""
    site = targets.head
    if site.bias is None:
        return None
    for group in (found.own_copies, found.base_copies):
        if (entry := group.get(site.bias_name)) and ledger.fits(entry, size):
            group[site.bias_name] = Entry(entry.key, _resized(entry.tensor, len(site.bias)))
            return entry.tensor.float()
    return _resized(site.bias.float().cpu(), size)


def _merged_rows(head: _Table, bias: Tensor | None, pair: Pair | None) -> dict[str, Tensor]:
    """The head's own rows take a GEMM of their own, so their LoRA is merged into them."""
    rows, bias = head.rows, None if bias is None else bias[head.ids]
    if pair:
        pair = pair.rows(head.ids)
        rows = torch.addmm(rows.float(), pair.b.float(), pair.a.float(), alpha=pair.scale)
        if pair.magnitude is not None:
            rows *= 1 + dora_gain(head.rows, pair)[:, None]
        if pair.bias is not None:
            bias = pair.bias.float() * pair.scale + (0 if bias is None else bias)
    return {"head.rows": rows} | ({} if bias is None else {"head.bias": bias})


def _resized(tensor: Tensor, rows: int) -> Tensor:
    return F.pad(tensor, (*[0, 0] * (tensor.dim() - 1), 0, rows - len(tensor)))
