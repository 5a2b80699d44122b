"""Loads one rank's share of a model, and describes the whole model to its adapters."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from ..config import EngineConfig
from ..host import gib
from ..split import Split
from ..targets import Site, Targets
from . import load
from .checkpoint import ByExpert, open_checkpoint
from .splitting import Splits, split_modules

logger = logging.getLogger(__name__)


class Whole(NamedTuple):
    """The parameters that were split, as they were before. Their values stay on disk."""

    ranks: int
    splits: Splits
    parameters: Mapping[str, Tensor]
    by_expert: Mapping[str, ByExpert]
    """For these, `parameters` has only the shape."""

    def targets(self, own: Targets) -> Targets:
        parameters = {
            module: {name: self.parameters.get(f"{module}.{name}", t) for name, t in held.items()}
            for module, held in own.parameters.items()
        }
        return dataclasses.replace(
            own,
            sites=[self._site(site) for site in own.sites],
            head=self._site(own.head),
            parameters=parameters,
            ranks=self.ranks,
            shares=own.sites,
        )

    def _site(self, site: Site) -> Site:
        if not isinstance(split := self.splits.get(site.name), Split):
            return site
        weight, bias = self.parameters[site.name], self.parameters.get(site.bias_name)
        if site.transposed:
            weight, split = weight.mT, split._replace(dim=-3 - split.dim)
        half, rows = 0, slice(0, None)
        if split.dim == -2 and site.weight.shape[-2] == split.size:
            half = site.first_row // split.size
            rows = slice(half * split.length, (half + 1) * split.length)
        saved = self.by_expert.get(site.name)
        return site._replace(
            weight=weight[..., rows, :],
            bias=None if bias is None else bias[..., rows],
            first_row=rows.start,
            split=split,
            by_expert=saved.halves[half] if saved else (),
        )


def load_share(
    config: EngineConfig, model_config: Any, device: torch.device, dtype: torch.dtype, rank: int
) -> tuple[Any, Whole]:
    ranks, model = config.tensor_parallel_size, load.load_hollow(config, model_config, dtype)
    try:
        splits = split_modules(model, ranks)
    except ValueError as error:
        raise ValueError(f"{config.model!r} cannot be split over {ranks} ranks: {error}") from None
    # No weight is read for its shape alone, so any value serves.
    parameters = {
        name: torch.full((), 0.02, dtype=dtype).expand(model.get_parameter(name).shape)
        for name in splits
    }
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    embedding, head = names[model.get_input_embeddings()], names[model.get_output_embeddings()]
    is_tied = model.get_parameter(head) is model.get_parameter(embedding)
    for name, split in splits.items():
        _assign(model, name, split.cut(model.get_parameter(name), rank))
    if rank == 0:
        _log_replicated(model, splits)
    if device.type == "cpu":
        load.check_room(model)

    saved: dict[str, Tensor | ByExpert] = {}
    if config.load_format == "dummy":
        _initialise(config, model.to_empty(device=device), device)
    else:
        with load.reading(f"the model {config.model!r}"):
            saved = open_checkpoint(config, model, load.key_mapping(model_config))
            is_tied = is_tied and _settle_tie(saved, embedding, head)
            _read(config, model, saved, {head} if is_tied else set(), splits, device, rank)
    parameters |= {name: t for name in splits if isinstance(t := saved.get(name), Tensor)}
    if is_tied:
        parameters[head] = model.get_parameter(embedding).data
        _assign(model, head, splits[head].cut(parameters[head], rank))
    by_expert = {name: t for name, t in saved.items() if isinstance(t, ByExpert)}
    return model, Whole(ranks, splits, parameters, by_expert)


def _assign(model: Any, name: str, values: Tensor) -> None:
    path, _, own = name.rpartition(".")
    module = model.get_submodule(path)
    setattr(module, own, nn.Parameter(values, False) if own in module._parameters else values)


def _initialise(config: EngineConfig, model: Any, device: torch.device) -> None:
    """All ranks draw the same numbers, as they must for what is replicated."""
    with load.seeded(config, device):
        model.initialize_weights()


def _settle_tie(saved: dict[str, Any], embedding: str, head: str) -> bool:
    """Like transformers: either may be saved, and two that differ are not tied after all."""
    if head in saved and saved.setdefault(embedding, saved[head]) is not saved[head]:
        return torch.equal(saved[embedding], saved[head])
    return True


def _read(
    config: EngineConfig,
    model: Any,
    saved: Mapping[str, Tensor | ByExpert],
    skipped: set[str],
    splits: Splits,
    device: torch.device,
    rank: int,
) -> None:
    wanted = {name: t for name, t in model.state_dict().items() if name not in skipped}
    load.refuse_missing(wanted.keys() - saved.keys())
    for name, buffer in list(model.named_buffers()):
        _assign(model, name, torch.empty_like(buffer, device=device))
    _initialise(config, model, device)  # for the buffers that checkpoints leave out
    wider = [glob.replace("*", ".*") for glob in model._get_dtype_plan(model.dtype)]
    for name, hollow in wanted.items():

        def cut(whole: Tensor, name: str = name) -> Tensor:
            return splits[name].cut(whole, rank) if name in splits else whole

        try:
            own = source.merge(cut) if isinstance(source := saved[name], ByExpert) else cut(source)
        except RuntimeError:
            own = None
        if own is None or own.shape != hollow.shape:
            raise ValueError(f"{name} has another shape than its config says")
        dtype = torch.float32 if any(re.search(glob, name) for glob in wider) else hollow.dtype
        _assign(model, name, own.to(device, dtype).contiguous())
    with contextlib.suppress(OSError):  # without the file, the config's settings stand
        generation: Any = transformers.GenerationConfig
        model.generation_config = generation.from_pretrained(config.model, revision=config.revision)


def _log_replicated(model: Any, splits: Splits) -> None:
    whole = {name: p for name, p in model.named_parameters() if name not in splits}
    kinds = {re.sub(r"\.\d+\.", ".*.", name): None for name, p in whole.items() if p.dim() > 1}
    size = gib(sum(parameter.nbytes for parameter in whole.values()))
    logger.info("every rank holds all of the norms and of %s: %s", ", ".join(kinds), size)
