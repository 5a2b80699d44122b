"""Routes the model's attention to `paged_attention`, through transformers' own interface."""

from typing import Any, Final, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface

from ..ops.attention import paged_attention

IMPLEMENTATION: Final = "compiled_lora"


def dispatch(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    **options: Any,
) -> tuple[Tensor, None]:
    """The model hands its keyword arguments down to here, and `attend` is among them."""
    if "attend" not in options:
        raise ValueError("it does not pass keyword arguments down to its attention")
    return options.pop("attend")(module, query, key, value, attention_mask, options), None


AttentionInterface.register(IMPLEMENTATION, dispatch)


class PagedAttention(NamedTuple):
    """One step's attention. `slots` says where each row's key and value go."""

    slots: Tensor
    pages: Tensor
    decodes: Tensor
    prefills: Tensor

    def __call__(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, options: dict[str, Any]
    ) -> Tensor:
        keys, values = module.paged_keys, module.paged_values
        q, k, v = (heads[0].transpose(0, 1).to(keys.dtype) for heads in (q, k, v))
        # Plain indexing, so that Inductor fuses the write with the rotation before it.
        keys.index_put_((self.slots,), k)
        values.index_put_((self.slots,), v)
        out = q.new_empty(q.shape)
        paged_attention(
            out,
            q.contiguous(),
            keys,
            values,
            self.pages,
            self.decodes,
            self.prefills,
            float(options.get("scaling") or q.shape[-1] ** -0.5),
            module.paged_window,
            float(options.get("softcap") or 0),
            options.get("s_aux"),
        )
        return out[None]
