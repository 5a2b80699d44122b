"""Warns of a processor that an adapter brings: every image goes through the model's own."""

import logging

from ..errors import shorten
from ..model.hf.processor import ImageProcessor
from .peft.files import IMAGE_PROCESSOR_CONFIG, PROCESSOR_CONFIG
from .sources import AdapterSource

logger = logging.getLogger(__name__)


def warn_of_another_processor(source: AdapterSource, processor: ImageProcessor) -> None:
    """Say so if the adapter was trained on images that were prepared otherwise than ours are."""
    try:
        different = processor.differences(
            source.read_other_config(PROCESSOR_CONFIG),
            source.read_other_config(IMAGE_PROCESSOR_CONFIG),
        )
    except Exception as error:  # a processor's checks raise errors of their own
        cause = shorten(str(error))
        logger.warning("the processor in %s fails, and is not used: %r", source, cause)
        return
    if different:
        logger.warning(
            "the processor in %s is not used, and differs from the model's in %s: "
            "to prepare images as in training, set mm_processor_kwargs",
            source,
            ", ".join(different),
        )
