"""Adds LoRA to the model's linears, in eager and traced runs alike."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..ops.lora import lora_expand, lora_shrink


class ApplyLoRA(TorchFunctionMode):
    """Follows each `linear` whose weight has `lora_tiles` with shrink and expand.

    Going by the weight, not by the module's type, also catches subclasses and bare parameters.
    This is the unfused form; the passes fuse it.
    """

    def __init__(self, pool: Tensor, spans: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.pool, self.spans, self.scales = pool, spans, scales

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is F.linear:
            return self._linear(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _linear(self, input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        if not hasattr(weight, "lora_tiles"):
            return F.linear(input, weight, bias)
        x = input.reshape(-1, input.shape[-1])
        lora = (self.pool, weight.lora_tiles, self.spans, self.scales)
        y: Tensor = lora_expand(F.linear(x, weight, bias), lora_shrink(x, *lora), *lora)
        return y.view(*input.shape[:-1], weight.shape[0])
