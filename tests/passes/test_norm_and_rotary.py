"""`fuse_norm` and `fuse_rotary`: what each rewrites, and the near misses it leaves."""

import pytest
import torch
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import remove_noop_ops
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map

from compiled_lora.ops.quantize_kv import quantize_kv
from compiled_lora.passes import Pipeline


def rewrites(name, function, *inputs):
    """How often the pass rewrote the graph. Results, and inputs that it writes, must hold."""
    module = make_fx(torch.func.functionalize(function), select_decomp_table(), "fake")(*inputs)
    remove_noop_ops(module.graph)
    passes = Pipeline()
    passes(module.graph)
    module.recompile()
    copies = tree_map(torch.clone, inputs)
    torch.testing.assert_close((module(*copies), copies), (function(*inputs), inputs))
    return passes.rewrites[name]


def unit(x, power=2, dim=-1):
    return x * torch.rsqrt(x.pow(power).mean(dim, keepdim=True) + 1e-3)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b, w: w * unit(a), 1),
        (lambda a, b, w: unit(a) * (1.0 + w), 1),
        (lambda a, b, w: ((x := a + b) * 2, w * unit(x)), 1),
        (lambda a, b, w: w * unit(a + w), 1),
        (lambda a, b, w: w * unit(a.add(b, alpha=2)), 1),
        (lambda a, b, w: w * unit(a, power=4), 0),
        (lambda a, b, w: w * unit(a, dim=1), 0),
        (lambda a, b, w: b * unit(a), 0),
        (lambda a, b, w: w.exp() * unit(a), 0),
        (lambda a, b, w: w.view(8, 1) * unit(a), 0),
        (lambda a, b, w: w * (b * torch.rsqrt(a.pow(2).mean(-1, keepdim=True) + 1e-3)), 0),
        (lambda a, b, w: unit(a), 0),
    ],
)
def test_fuse_norm(function, expected):
    inputs = (torch.randn(1, 8, 8), torch.randn(1, 8, 8), torch.randn(8))
    assert rewrites("fuse_norm", function, *inputs) == expected


def by_halves(x):
    return torch.cat([-x[..., 4:], x[..., :4]], dim=-1)


def attention_inputs(
    turn_q=by_halves, turn_k=by_halves, normed=(False, False), k_factor=1, quantize=None
):
    def function(q, k, v, cos, sin, keys, values, slots, weight, kv_scales):
        q, k = (weight * unit(x) if on else x for x, on in zip((q, k), normed, strict=True))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        q = q * cos.unsqueeze(1) + turn_q(q) * sin.unsqueeze(1)
        k_sin = sin if k_factor == 1 else sin * k_factor
        k = k * cos.unsqueeze(1) + turn_k(k) * k_sin.unsqueeze(1)
        k, v = (x[0].transpose(0, 1) for x in (k, v))
        k, v = quantize(k, v, kv_scales) if quantize else (k, v)
        keys.index_put_((slots,), k)
        values.index_put_((slots,), v)
        return (q[0].transpose(0, 1).contiguous(),)

    return function


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 1),
        ({"normed": (True, True)}, 1),
        ({"normed": (True, False)}, 0),
        ({"k_factor": 2}, 0),
        ({"turn_k": lambda x: torch.cat([x[..., 4:], -x[..., :4]], dim=-1)}, 0),
        ({"turn_q": lambda x: torch.cat([-x[..., 2:], x[..., :2]], dim=-1)}, 0),
        ({"quantize": quantize_kv}, 1),
        ({"quantize": quantize_kv, "normed": (True, True)}, 1),
        ({"quantize": lambda k, v, s: quantize_kv(k, v, s * 2)}, 0),
        ({"quantize": lambda k, v, s: quantize_kv(v, k, s)[::-1]}, 0),
        ({"quantize": lambda k, v, s: (quantize_kv(k, v, s)[0], quantize_kv(v, k, s)[0])}, 0),
    ],
)
def test_fuse_rotary(options, expected):
    heads = [torch.randn(1, 5, count, 8) for count in (4, 2, 2)]
    angles = [torch.randn(1, 5, 8) for _ in "cs"]
    caches = [torch.randn(9, 2, 8) for _ in "kv"]
    caches = [cache.byte() for cache in caches] if "quantize" in options else caches
    slots, kv_scales = torch.tensor([7, 1, 2, 0, 4]), torch.tensor([0.01, 0.3])
    inputs = (*heads, *angles, *caches, slots, torch.randn(8), kv_scales)
    assert rewrites("fuse_rotary", attention_inputs(**options), *inputs) == expected
