"""Encodes an image by the multimodal model's own forward, stopped where its text model starts.

So whatever a family does between pixels and rows, its own code does it.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ...errors import UnsupportedModelError, UserError, shorten
from ...images.processed import ProcessedImage
from .multimodal import WholeModel
from .processor import ImageProcessor

_DEEP_FEATURES: Final = "deepstack_visual_embeds"
"""The text model's argument for features that are added to its first layers' outputs."""


class BodyCall(NamedTuple):
    """What a multimodal model hands to its text model."""

    arguments: dict[str, Any]

    @property
    def deep_features(self) -> list[Tensor]:
        return list(self.arguments.get(_DEEP_FEATURES) or ())

    def features(self, positions: Tensor) -> Tensor:
        """[rows, layers + 1, hidden]: the embeddings at these positions, then the deep features."""
        if (embeddings := self.arguments.get("inputs_embeds")) is None:
            raise UnsupportedModelError("it does not give its text model an image as embeddings")
        return torch.stack([embeddings[0, positions], *self.deep_features], dim=1)


class _BodyReachedError(Exception):
    """Carries a `BodyCall` out of the multimodal model's forward."""


class Tower:
    """All that images pass through on their way to the text model: the tower and the connector."""

    def __init__(
        self, whole: WholeModel, processor: ImageProcessor, text_model: PreTrainedModel
    ) -> None:
        """`whole` has its weights, and nothing in the places of its body and its head."""
        self.processor = processor
        self.model = whole.model
        self.modules = dict(whole.model.named_modules(remove_duplicate=False))
        self.tensors: dict[str, Tensor] = {
            **dict(whole.model.named_parameters(remove_duplicate=False)),
            **dict(whole.model.named_buffers(remove_duplicate=False)),
        }
        """By their names in the multimodal model, like `modules`."""
        self._device = text_model.device
        self._layers = [
            m for m in whole.model.modules() if isinstance(m, GradientCheckpointingLayer)
        ]
        for layer in self._layers[:1]:
            layer.register_forward_pre_hook(_with_contiguous_input)
        # A copy shares the body's embeddings, in which the multimodal model looks its tokens up.
        body = copy.copy(text_model.base_model)
        vars(body)["forward"] = _stop
        whole.model.set_submodule(whole.body_name, body)

    def encode(self, image: ProcessedImage) -> Tensor:
        """An image's features, as `BodyCall.features` has them."""
        positions = torch.from_numpy(image.feature_positions).to(self._device)
        return self.run(image.inputs).features(positions)

    def run(self, inputs: Mapping[str, Tensor]) -> BodyCall:
        """Run the multimodal model up to its text model."""
        on_device = {name: tensor.to(self._device) for name, tensor in inputs.items()}
        try:
            self.model(**on_device, use_cache=False)
        except _BodyReachedError as reached:
            call: BodyCall = reached.args[0]
            return call
        raise UnsupportedModelError("it does not call its text model")

    @contextlib.contextmanager
    def abridged(self) -> Iterator[None]:
        """Skip the layers that keep their input's shape: for the same shapes, and no meaning.

        The first of each kind does run, to show that, and so takes the memory that any would.
        """
        keeps_shape: dict[tuple[type, int], bool] = {}

        def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> object:
            x = next(iter((*args, *kwargs.values())))
            kind = (type(layer), x.shape[-1])
            if keeps_shape.get(kind):
                return x
            output = type(layer).forward(layer, *args, **kwargs)
            keeps_shape[kind] = isinstance(output, Tensor) and output.shape == x.shape
            return x if keeps_shape[kind] else output

        with contextlib.ExitStack() as undo:
            for layer in self._layers:
                vars(layer)["forward"] = functools.partial(forward, layer)
                undo.callback(delattr, layer, "forward")
            yield


@contextlib.contextmanager
def blaming_the_tower(reason: str) -> Iterator[None]:
    """Take a failure in the block to mean that images are unsupported, since text needs none."""
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError, UserError):
        raise
    except Exception as error:  # a processor or a tower may raise anything
        raise UnsupportedModelError(f"{reason} ({shorten(repr(error))})") from error


def _with_contiguous_input(_: nn.Module, args: tuple[object, ...]) -> tuple[object, ...]:
    """Patches may come transposed from a convolution, and every residual would then stay so."""
    match args:
        case (Tensor() as patches, *others):
            return (patches.contiguous(), *others)
    return args


def _stop(*args: object, **kwargs: object) -> None:
    if args:
        raise UnsupportedModelError("it does not name the arguments of its text model")
    raise _BodyReachedError(BodyCall(kwargs))
