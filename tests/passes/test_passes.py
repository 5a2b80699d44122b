"""The passes over linears and routers: what each rewrites, and the near misses it leaves."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

import compiled_lora.ops
from compiled_lora.ops.experts import expert_routes
from compiled_lora.ops.lora import fused_linear, lora_expand, lora_shrink
from compiled_lora.passes import Pipeline
from tests.ops.cases import linear_case


def run_passes(passes, function, dtype=torch.float32, **tolerances):
    """The function's ATen graph after these passes, which must not have changed its numbers."""
    case = linear_case(9, 48, (48, 48, 48, 48), dtype=dtype)
    case.pool.nan_to_num_()
    shared = (case.pool, case.spans, case.scales)
    inputs = (case.x, case.weights, case.biases, case.tile_tables, shared)
    module = make_fx(function, select_decomp_table(), tracing_mode="fake")(*inputs)
    passes(module.graph)
    module.recompile()
    torch.testing.assert_close(module(*inputs), function(*inputs), **tolerances)
    return module


def rewrite(function, disabled=()):
    """Run the passes on an ATen graph. Returns the counts and the ops left; numbers must hold."""
    passes = Pipeline(disabled)
    module = run_passes(passes, function)
    names = [getattr(node.target, "__name__", "").split(".")[0] for node in module.graph.nodes]
    ops = [name for name in names if "mm" in name or "lora" in name or "linear" in name]
    return (passes.rewrites["fuse_expand"], passes.rewrites["merge_linears"]), ops


def adapted(x, weight, bias, tile_table, shared, shrunk=None, shrink_table=None):
    pool, *routing = shared
    x = x[None].reshape(-1, 48)
    h = lora_shrink(
        x if shrunk is None else shrunk,
        pool,
        tile_table if shrink_table is None else shrink_table,
        *routing,
    )
    return lora_expand(F.linear(x, weight, bias), h, pool, tile_table, *routing)


@pytest.mark.parametrize("bias", [False, True])
def test_expand_fuses_into_its_linear(bias):
    def function(x, w, b, t, shared):
        return adapted(x, w[0], b[0] if bias else None, t[0], shared)

    assert rewrite(function) == ((1, 0), ["fused_linear"])
    unfused = ["lora_shrink", "addmm" if bias else "mm", "lora_expand"]
    assert rewrite(function, ["fuse_expand"]) == ((0, 0), unfused)


def base_read_twice(x, w, b, t, shared):
    pool, *routing = shared
    y = F.linear(x, w[0])
    return lora_expand(y, lora_shrink(x, pool, t[0], *routing), pool, t[0], *routing) + y


def residual_as_bias(x, w, b, t, shared):
    pool, *routing = shared
    y = torch.addmm(x, x, w[0].T)
    return lora_expand(y, lora_shrink(x, pool, t[0], *routing), pool, t[0], *routing)


@pytest.mark.parametrize(
    "function",
    [
        base_read_twice,
        residual_as_bias,
        lambda x, w, b, t, shared: adapted(x, w[0], None, t[0], shared, shrunk=x * 2),
        lambda x, w, b, t, shared: adapted(x, w[0], None, t[0], shared, shrink_table=t[2]),
    ],
    ids=["base read twice", "residual as bias", "other input", "other tiles"],
)
def test_a_near_miss_is_not_fused(function):
    counts, ops = rewrite(function)
    assert counts == (0, 0)
    assert "lora_expand" in ops


def siblings(count):
    return lambda x, w, b, t, shared: [adapted(x, w[i], b[i], t[i], shared) for i in range(count)]


def test_siblings_merge():
    assert rewrite(siblings(3)) == ((3, 1), ["fused_linear"])
    assert rewrite(siblings(4)) == ((4, 1), ["fused_linear"] * 2)
    assert rewrite(siblings(3), ["merge_linears"]) == ((3, 0), ["fused_linear"] * 3)


def test_plain_siblings_merge_even_when_they_read_a_merged_output():
    def function(x, w, b, t, shared):
        first, second = F.linear(x, w[0]), F.linear(x, w[1])
        return first, F.linear(second, w[2]), F.linear(second, w[3])

    assert rewrite(function) == ((0, 2), ["fused_linear"] * 2)


@pytest.mark.parametrize(
    "second",
    [
        lambda x, w, b, t, shared: adapted(x + 1, w[1], None, t[1], shared),
        lambda x, w, b, t, shared: adapted(x, w[1], b[1], t[1], shared),
        lambda x, w, b, t, shared: adapted(x, w[1] * 2, None, t[1], shared),
        lambda x, w, b, t, shared: adapted(x, w[1], None, t[1], (*shared[:2], shared[2] * 2)),
        lambda x, w, b, t, shared: F.linear(x, w[1]),
    ],
    ids=["other input", "one bias", "computed weight", "other scales", "no adapter"],
)
def test_a_near_miss_is_not_merged(second):
    def function(x, w, b, t, shared):
        return adapted(x, w[0], None, t[0], shared), second(x, w, b, t, shared)

    (_, merges), ops = rewrite(function)
    assert (merges, len(ops)) == (0, 2)


def test_the_key_tells_pipelines_apart():
    assert Pipeline().uuid() == Pipeline().uuid() != Pipeline(["fuse_expand"]).uuid()


def test_a_missing_source_folder_does_not_hash_as_empty(monkeypatch, tmp_path):
    monkeypatch.setattr(compiled_lora.ops, "__file__", str(tmp_path / "gone" / "__init__.py"))
    with pytest.raises(FileNotFoundError, match="no source files"):
        Pipeline().uuid()


def count(name, function, dtype=torch.float32):
    """How often one pass rewrote the graph, and the graph's source; numbers must hold."""
    passes = Pipeline()
    module = run_passes(passes, function, dtype, atol=1e-2, rtol=1e-2)
    return passes.rewrites[name], module.code


def mlp(combine):
    def function(x, w, b, t, shared):
        first, second = (adapted(x, w[i], b[i], t[i], shared)[None] for i in range(2))
        return combine(first, second)

    return function


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "combine",
    [lambda g, u: F.silu(g) * u, lambda u, g: u * F.silu(g), lambda g, u: g * g.sigmoid() * u],
)
def test_swiglu_fuses(combine, dtype):
    rewrites, code = count("fuse_swiglu", mlp(combine), dtype)
    assert (rewrites, "fused_linear" in code, "mul" in code) == (1, False, False)


@pytest.mark.parametrize(
    "combine",
    [
        lambda g, u: F.gelu(g) * u,
        lambda g, u: F.silu(g) + u,
        lambda g, u: F.silu(g) * u + g,
        lambda g, u: F.silu(g) * u + u,
        lambda g, u: g / ((-g).exp() + 2) * u,
        lambda g, u: F.silu(g.view(9, 1, 48)) * u,
    ],
)
def test_a_near_miss_is_not_swiglu(combine):
    assert count("fuse_swiglu", mlp(combine))[0] == 0


def test_a_linear_reads_ahead_only_what_the_graph_is_given():
    def function(x, w, *_):
        (computed,) = fused_linear(w[0] * 2, [w[1]], [], [])
        return fused_linear(x, [computed], [], [])

    rewrites, code = count("read_ahead", function)
    marked = ["reads_ahead" in line for line in code.splitlines() if "fused_linear.default" in line]
    assert (rewrites, marked) == (1, [True, False])


def router(choose):
    def function(x, w, b, t, shared):
        logits = adapted(F.linear(x, w[1]), w[0], b[0], t[0], shared)
        weights, choices = choose(logits)
        return weights, expert_routes(choices, 48)

    return function


@pytest.mark.parametrize(
    ("choose", "dtype"),
    [
        (lambda logits: logits.softmax(-1, torch.float32).topk(2), "float32"),
        (lambda logits: logits.topk(2, dim=-1), "float16"),
        (lambda logits: (logits.float().softmax(-1), logits.topk(2).indices), "float16"),
    ],
)
def test_only_the_routers_linear_becomes_a_gate_gemm(choose, dtype):
    rewrites, code = count("gate_gemm", router(choose), torch.float16)
    assert rewrites == code.count("compiled_lora.gate_gemm") == code.count("top_k.default") == 1
    assert f"torch.{dtype}, [" in code


def test_a_top_k_that_routes_nothing_or_takes_the_smallest_is_left_alone():
    assert count("gate_gemm", lambda x, w, *_: F.linear(x, w[0]).topk(2)[0])[0] == 0
    assert count("router_top_k", lambda x, w, *_: F.linear(x, w[0]).topk(2)[0])[0] == 0
    assert count("router_top_k", router(lambda logits: logits.topk(2, -1, False)))[0] == 0
