"""Encodes a step's images, ahead of the graphs, and puts their features among its inputs."""

import torch
from torch import Tensor

from ..adapters.store.device_pool import DevicePool
from ..errors import ConfigError
from ..images.processed import ProcessedImage
from ..model.decoder import Decoder
from ..model.hf.image_probe import stand_in_token_id
from ..model.hf.processor import ImageProcessor, sample_image
from ..model.hf.tower import blaming_the_tower
from ..model.inputs import StepInputs
from ..model.tower_lora import adapted
from ..scheduler.limits import Limits
from ..scheduler.plan import Encoding, StepImages
from ..utils.transfer import to_device

_LARGEST_SIDE = 4096
"""Of the image that start-up measures. No known processor keeps more pixels than it has."""
_SMALLEST_SIDE = 256
_MARGIN = 2
"""For what an abridged tower leaves out: adapters' products, and layers' outputs that are kept."""


class ImageEncoder:
    """Runs the tower, and holds the features that the scheduler's `FeatureCache` counts."""

    def __init__(self, decoder: Decoder, pool: DevicePool) -> None:
        assert decoder.tower is not None
        self._tower = decoder.tower
        self._pool = pool
        self._stand_in = stand_in_token_id(decoder.model)
        self._features: dict[bytes, Tensor] = {}

    def fill(self, images: StepImages, inputs: StepInputs) -> None:
        """Give the images' rows their features. The step's adapters must be in the pool."""
        self._features = {key: own for key, own in self._features.items() if key in images.kept}
        for encoding in images.encodings:
            self._features[encoding.key] = self._encode(encoding)
        for key, features, rows in images.rows:
            index = to_device(rows, torch.int64, inputs.token_ids.device)
            inputs.image_features.index_copy_(0, index, self._features[key][features])
            inputs.is_image.index_fill_(0, index, 1)
            inputs.token_ids.index_fill_(0, index, self._stand_in)

    def clear(self) -> None:
        self._features.clear()

    def _encode(self, encoding: Encoding) -> Tensor:
        mix = [(self._pool.tower(placement), scale) for placement, scale in encoding.adapters]
        with adapted(self._tower, mix):
            return self._tower.encode(encoding.image)


@torch.inference_mode()
def profile_images(decoder: Decoder, limits: Limits) -> int:
    """Warm the tower up on a GPU. Returns the bytes that images take, besides its weights."""
    assert decoder.tower is not None
    with blaming_the_tower("the model's processor fails: mend it, or set language_model_only"):
        image = _largest_image(decoder.tower.processor, limits.max_model_len)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    try:
        with decoder.tower.abridged():
            features = decoder.tower.encode(image)
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            f"the GPU has no room to encode an image of {image.num_features} tokens: lower the "
            "size in mm_processor_kwargs, or set language_model_only"
        ) from error
    peak = torch.cuda.max_memory_allocated() - before
    num_rows = limits.num_feature_rows + limits.max_num_batched_tokens
    return _MARGIN * peak + num_rows * features[0].nbytes


def _largest_image(processor: ImageProcessor, max_tokens: int) -> ProcessedImage:
    """One that is at least as large as any that fits a prompt, and not needlessly so."""
    side = _LARGEST_SIDE
    while True:
        image = processor.process(sample_image(side, side))
        side //= 2  # which leaves a quarter of the tokens, unless their number is fixed
        if image.num_features <= 4 * max_tokens or side < _SMALLEST_SIDE:
            return image
