"""Finds how a model takes images, and refuses them unless our way gives what its own code does.

Our way is to encode each image alone, and to hand its features to the text model as rows. One
prompt with two images is run both ways.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...errors import UnsupportedModelError
from ...images.processed import PromptImages
from ..spec import ImageSpec, ModelSpec
from .causal_lm import CausalLM
from .image_rows import ImageRows, position_ids
from .observe import Observation, observe_call, recording_masks, rule_of
from .processor import sample_image
from .tower import BodyCall, Tower, blaming_the_tower

_SIZES = ((224, 56), (64, 192))
"""Thin, so that a processor that cuts images up makes few parts."""
_TEXT = "a {} b {} c"
_ROUNDING = 0.05


class _Sample(NamedTuple):
    """A prompt with images, and what the model's own code makes of it."""

    token_ids: Tensor
    images: PromptImages
    call: BodyCall
    features: Tensor


def probe_images(model: PreTrainedModel, spec: ModelSpec, tower: Tower) -> ModelSpec:
    """A text model's spec, with how it takes images. Raises UnsupportedModelError."""
    with blaming_the_tower("its processor or its tower fails on a sample image"), torch.no_grad():
        sample = _run_sample(model, tower)
        seen = observe_call(model, sample.call.arguments)
        two_way = _two_way_layers(model, spec, seen, sample.images)
        images = ImageSpec(len(sample.call.deep_features), tower.processor.has_three_axes)
        _check_rows(model, sample, images, seen)
    kv_cache = {
        name: dataclasses.replace(layer, is_two_way=name in two_way)
        for name, layer in spec.kv_cache.items()
    }
    return dataclasses.replace(spec, kv_cache=kv_cache, images=images)


def stand_in_token_id(model: PreTrainedModel) -> int:
    """The token that an image's row counts as, where a model looks it up in a further table."""
    token_id: int = getattr(model.config, "pad_token_id", None) or 0
    return token_id if 0 <= token_id < model.config.vocab_size else 0


def _run_sample(model: PreTrainedModel, tower: Tower) -> _Sample:
    """Check that an image's tokens and features are the same alone as beside text and another."""
    processor = tower.processor
    pixels = [sample_image(*size) for size in _SIZES]
    alone = list(map(processor.process, pixels))
    together = processor.process_together(_TEXT.format(*[processor.placeholder] * 2), pixels)
    token_ids = processor.encode(_TEXT.format(*(image.text for image in alone)))
    if together["input_ids"][0].tolist() != token_ids:
        raise UnsupportedModelError("an image's tokens depend on the rest of its prompt")
    ids = torch.tensor(token_ids, device=model.device)

    with tower.abridged():
        with recording_masks(tower.model.config.get_text_config()):
            call = tower.run(together)
        # An adapter may change the embedding, which a cached feature would not follow.
        with model.get_input_embeddings().register_forward_hook(lambda *io: 1 - io[-1]):
            each = torch.cat(list(map(tower.encode, alone)))
    features = call.features((ids == processor.image_token_id).nonzero().flatten())
    if not features.isfinite().all():
        raise UnsupportedModelError(
            f"a sample image's features are NaN or infinite in {model.dtype}"
        )
    if (each - features).float().norm() > _ROUNDING * features.float().norm():
        raise UnsupportedModelError("an image's features depend on text, or on other images")
    images = PromptImages(alone, token_ids, processor.image_token_id, is_two_way=True)
    return _Sample(ids, images, call, features)


def _two_way_layers(
    model: PreTrainedModel, spec: ModelSpec, seen: Observation, images: PromptImages
) -> set[str]:
    """The attention modules in which an image's rows see one another."""
    names = {module: name for name, module in model.named_modules()}
    keys = torch.arange(len(seen.hidden_states), device=model.device)
    queries = keys[:, None]
    last_seen = queries.clone()
    for span in images.two_way_spans:
        last_seen[span.start : span.stop] = span[-1]
    two_way = set()
    for call in seen.attention_calls:
        name = names[call.module]
        if (rule := rule_of(call.mask)) is None:
            raise UnsupportedModelError("its attention has a mask of its own for images")
        visible = rule(keys[0], keys[0], queries, keys)
        in_window = keys > queries - (spec.kv_cache[name].sliding_window or len(keys))
        if torch.equal(visible, in_window & (keys <= queries)):
            continue
        if not torch.equal(visible, in_window & (keys <= last_seen)):
            raise UnsupportedModelError("its attention is two-way beyond the rows of one image")
        two_way.add(name)
    return two_way


def _check_rows(
    model: PreTrainedModel, sample: _Sample, spec: ImageSpec, expected: Observation
) -> None:
    """Check that features and positions are all that the text model is given for an image."""
    is_image = torch.zeros_like(sample.token_ids, dtype=torch.bool)
    for placed in sample.images.images:
        is_image[placed.positions] = True
    offsets = sample.images.position_offsets(0, len(is_image))
    arguments: Mapping[str, Any] = {
        "input_ids": sample.token_ids.masked_fill(is_image, stand_in_token_id(model))[None],
        "position_ids": position_ids(
            torch.arange(len(is_image), device=model.device),
            None if offsets is None else torch.from_numpy(offsets).to(model.device),
        ),
    }
    features = sample.features.new_zeros(len(is_image), *sample.features.shape[1:])
    features[is_image] = sample.features
    rows = ImageRows(model.get_input_embeddings(), CausalLM(model).layers[: spec.num_deep_layers])
    rows.is_image = is_image
    rows.features = features
    try:
        actual = observe_call(model, arguments)
    finally:
        rows.remove()
    ours, theirs = _all_values(actual), _all_values(expected)
    if len(ours) != len(theirs) or not all(map(torch.equal, ours, theirs)):
        raise UnsupportedModelError("its text model takes more of an image than rows and positions")


def _all_values(seen: Observation) -> list[Tensor]:
    by_layer = ((call.query, call.key, call.value) for call in seen.attention_calls)
    return [seen.hidden_states, *(tensor for own in by_layer for tensor in own)]
