"""What an adapter does to the embedding and the head: rows of its own, and LoRA on either."""

from typing import Final, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.spec import Site
from ...model.targets import AdapterTargets
from ..adapter import Task
from .config import PeftConfig
from .deltas import Deltas, LoRAPair, differing_rows, dora_gain, merged
from .keys import EQUALS_BASE, SUPERSEDED, LoRALayer, MatchReport, SavedTensor, SortedTensors
from .pairs import AdaptedModule, read_pair

MAX_ADDED_TOKENS: Final = 2**18
_OWN_ROWS = "rows of the adapter's own vocabulary"


class _Table(NamedTuple):
    """An embedding or a head as the adapter has it: the model's, but for these rows."""

    size: int
    ids: Tensor
    """Rising."""
    rows: Tensor
    whole: Tensor | None
    """The saved weight, if there is one."""

    def is_the_models(self, site: Site) -> bool:
        return not len(self.ids) and self.size == site.out_features


class _SavedTable(NamedTuple):
    """The tensors that an adapter has for the embedding, or for the head."""

    own_copy: SavedTensor | None
    base_copy: SavedTensor | None
    trained_rows: SavedTensor | None
    trained_ids: list[int]


def take_vocabulary(
    found: SortedTensors,
    config: PeftConfig,
    targets: AdapterTargets,
    report: MatchReport,
    task: Task,
) -> tuple[Deltas, LoRAPair | None]:
    """Start an adapter's deltas from its embedding and head, taking their tensors out of `found`.

    Also returns the head's LoRA on the model's own tokens, which is then added like any other.
    """
    return _VocabularyMatcher(found, config, targets, report).match(task)


class _VocabularyMatcher:
    """The state of one `take_vocabulary`."""

    def __init__(
        self, found: SortedTensors, config: PeftConfig, targets: AdapterTargets, report: MatchReport
    ) -> None:
        self._found = found
        self._device = found.device
        self._config = config
        self._targets = targets
        self._report = report
        self._tied_rank: int | None = None
        """Of the embedding's LoRA, if PEFT gives the head the same tensors."""

    def match(self, task: Task) -> tuple[Deltas, LoRAPair | None]:
        if task == "generate":
            embedding, head = self._tables()
            deltas = Deltas(head.size)
            self._match_embedding(embedding, deltas)
            return deltas, self._match_head(head, deltas)
        # It was trained with no head, so the embedding alone sets its vocabulary.
        site = self._targets.embedding
        embedding = self._table(site, self._take_saved_table(site, is_embedding=True))
        is_resized = embedding.size != site.out_features
        deltas = Deltas(embedding.size if is_resized else self._targets.vocab_size, task=task)
        self._match_embedding(embedding, deltas)
        return deltas, None

    def _match_embedding(self, table: _Table, deltas: Deltas) -> None:
        site = self._targets.embedding
        if not table.is_the_models(site):
            deltas.replaced.add(site.name)
        if len(table.ids):
            deltas.vocabulary.embedding_ids = table.ids.int()
            deltas.vocabulary.embedding_rows = table.rows
        if pair := self._take_pair(site, out_features=site.in_features, in_features=table.size):
            deltas.adapted.add(site.name)
            if self._config.ensure_weight_tying and self._targets.is_tied:
                self._tied_rank = len(pair.a)
            deltas.vocabulary.embedding_a = pair.a.T
            deltas.vocabulary.embedding_b = pair.b.float() * pair.scale
            if pair.magnitude is not None:
                whole = self._targets.weight(site) if table.whole is None else table.whole
                deltas.vocabulary.embedding_gain = dora_gain(whole[: table.size].T, pair)

    def _match_head(self, table: _Table, deltas: Deltas) -> LoRAPair | None:
        site = self._targets.head
        if not table.is_the_models(site):
            deltas.replaced.add(site.name)
        pair = self._take_pair(site, out_features=table.size, in_features=site.in_features)
        bias = self._take_head_bias(table.size)
        if len(table.ids) and not self._report.faults:
            if bias is None and (base := self._targets.bias(site, self._device)) is not None:
                bias = _resized(base, table.size)
            deltas.vocabulary.head_ids = table.ids.int()
            deltas.vocabulary.head_rows, deltas.vocabulary.head_bias = merged(
                table.rows,
                None if bias is None else bias[table.ids],
                pair.select_outputs(table.ids) if pair else None,
            )
        if pair is None:
            return None
        # A token that the adapter lacks is masked later, so any row serves for it.
        rows = torch.arange(site.out_features, device=self._device).clamp(max=table.size - 1)
        return pair.select_outputs(rows)

    def _tables(self) -> tuple[_Table, _Table]:
        """The adapter's embedding and head, which must have one size if it changes either."""
        saved_embedding, saved_head = self._take_saved_tables()
        embedding = self._table(self._targets.embedding, saved_embedding)
        head = self._table(self._targets.head, saved_head)
        keeps_embedding = embedding.is_the_models(self._targets.embedding)
        keeps_head = head.is_the_models(self._targets.head)
        if keeps_embedding and keeps_head:  # a model may embed tokens that it never predicts
            return embedding, head
        # When a vocabulary was cut short, PEFT may save just one of the two.
        size = min(embedding.size, head.size)
        if keeps_embedding:
            embedding = embedding._replace(size=size)
        if keeps_head:
            head = head._replace(size=size)
        if embedding.size != head.size:
            self._report.add_fault(
                "an embedding and a head of different sizes: put both in modules_to_save",
                f"{embedding.size} tokens against {head.size}",
            )
        return embedding, head

    def _take_saved_tables(self) -> tuple[_SavedTable, _SavedTable]:
        """Where the model ties the two, each has what PEFT would give it from the other."""
        is_tied = self._targets.is_tied
        embedding = self._take_saved_table(self._targets.embedding, is_embedding=True)
        head = self._take_saved_table(self._targets.head, is_embedding=is_tied)
        if not is_tied:
            return embedding, head
        base_copy = head.base_copy or embedding.base_copy
        head = head._replace(base_copy=base_copy)
        if self._config.ensure_weight_tying and not head.own_copy:
            head = head._replace(own_copy=embedding.own_copy)
        if embedding.trained_rows and not head.own_copy:
            head = head._replace(
                trained_rows=head.trained_rows or embedding.trained_rows,
                trained_ids=head.trained_ids or embedding.trained_ids,
            )
        return embedding._replace(base_copy=base_copy), head

    def _take_saved_table(self, site: Site, *, is_embedding: bool) -> _SavedTable:
        def take(group: dict[str, SavedTensor], suffix: str = "") -> SavedTensor | None:
            name = next((name for name in group if self._is_name_of(site, name + suffix)), "")
            return group.pop(name, None)

        base_copy = take(self._found.base_copies)
        if base_copy:  # unless `_table` finds a use for it
            self._report.destinations[base_copy.key] = SUPERSEDED
        trained_rows = take(self._found.token_rows, ".weight")
        names = trained_rows.module_names if trained_rows else ()
        return _SavedTable(
            own_copy=take(self._found.own_copies),
            base_copy=base_copy,
            trained_rows=trained_rows,
            trained_ids=self._config.trained_tokens_of(names, is_embedding=is_embedding),
        )

    def _is_name_of(self, site: Site, parameter: str) -> bool:
        return site.name in (parameter, self._targets.rename(parameter))

    def _table(self, site: Site, saved: _SavedTable) -> _Table:
        table = self._with_whole_copy(site, saved.own_copy or saved.base_copy)
        if saved.trained_rows is None:
            return table
        return self._with_trained_rows(table, saved.trained_rows, saved.trained_ids)

    def _with_whole_copy(self, site: Site, saved: SavedTensor | None) -> _Table:
        num_tokens = site.out_features
        width = site.in_features
        no_ids = torch.arange(0, device=self._device)
        the_models = _Table(num_tokens, no_ids, torch.empty(0, width, device=self._device), None)
        if saved is None:
            return the_models
        size = len(saved.tensor) if saved.tensor.dim() == 2 else num_tokens
        if not self._report.check_shape(
            saved, min(size, num_tokens + MAX_ADDED_TOKENS) or 1, width
        ):
            return the_models
        ids = differing_rows(saved.tensor, self._targets.weight(site))
        is_copy = not len(ids) and size == num_tokens
        self._report.destinations[saved.key] = EQUALS_BASE if is_copy else _OWN_ROWS
        rows = saved.tensor if len(ids) == size else saved.tensor[ids]
        return _Table(size, ids, rows, saved.tensor)

    def _with_trained_rows(self, table: _Table, saved: SavedTensor, ids: list[int]) -> _Table:
        if not self._report.check_shape(saved, len(ids), table.rows.shape[1]):
            return table
        added = sorted({token for token in ids if token >= table.size})
        if len(set(ids)) < len(ids) or added != list(range(table.size, table.size + len(added))):
            self._report.add_fault(
                "trainable_token_indices that repeat, or leave new tokens without a row: "
                "save it with save_embedding_layers=True",
                saved.key,
            )
            return table
        self._report.destinations[saved.key] = _OWN_ROWS
        trained = torch.tensor(ids, dtype=torch.int64, device=self._device)
        kept = ~torch.isin(table.ids, trained)
        all_ids, order = torch.cat([table.ids[kept], trained]).sort()
        rows = torch.cat([table.rows[kept].float(), saved.tensor.float()])[order]
        return _Table(table.size + len(added), all_ids, rows, table.whole)

    def _take_pair(self, site: Site, *, out_features: int, in_features: int) -> LoRAPair | None:
        # Neither lies inside a layer, and renaming every expert's name would be slow.
        outer = (layer.module for layer in self._found.lora if layer.module.count(".") < 3)
        name = next((module for module in outer if self._is_name_of(site, f"{module}.weight")), "")
        roles = self._found.lora.pop(LoRALayer(name), None)
        if roles is None:
            return None
        for saved in roles.values():
            self._report.destinations[saved.key] = f"LoRA on {site.name}"
        is_head = site is self._targets.head
        names = next(iter(roles.values())).module_names
        module = AdaptedModule(
            names, out_features, in_features, may_have_bias=is_head, tied_rank=self._tied_rank
        )
        return read_pair(roles, module, self._config, self._report)

    def _take_head_bias(self, size: int) -> Tensor | None:
        """The saved bias of all the adapter's tokens. `found` keeps it for the model's own."""
        site = self._targets.head
        if site.bias_name is None:
            return None
        for group in (self._found.own_copies, self._found.base_copies):
            saved = group.get(site.bias_name)
            if saved and self._report.check_shape(saved, size):
                resized = _resized(saved.tensor, site.out_features)
                group[site.bias_name] = saved._replace(tensor=resized)
                return saved.tensor.float()
        return None


def _resized(vector: Tensor, size: int) -> Tensor:
    return F.pad(vector, (0, size - len(vector)))
