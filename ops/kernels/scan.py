"""The gated delta rule and Mamba2's scan, which differ only by the constant DELTA.

Decode steps through a run's rows. Prefill takes a page of rows at a time: one kernel works out,
for all blocks at once, what their rows give each other, and a second carries the state through.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from ..layout import PAGE_SIZE, Recurrence, RunTables
from .columns import load_run, rows_of_block
from .gpu import Gpu, launch
from .operands import with_dense_rows

_DECODE_VALUES = 8
"""Rows of a head's state in one decode program. Few keep even a lone request's GPU busy."""


@triton.jit
def _inverse_length(x: tl.tensor) -> tl.tensor:
    """What scales each vector along the last axis to length 1."""
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, -1) + layout.L2_NORM_EPS)


@triton.jit
def _load_heads(
    x: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    head: tl.tensor,
    d: tl.tensor,
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Elements d of one head, in each of these rows."""
    pointers = x + rows[:, None] * STRIDE + head * DIM + d[None, :]
    return tl.load(pointers, is_row[:, None] & (d < DIM)[None, :], 0.0)


@triton.jit
def scan_decode_kernel(
    out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    state: tl.tensor,
    saves: tl.tensor,
    runs: tl.tensor,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DELTA: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One run's rows in turn, for part of a head's values. The grid is (parts, heads, runs)."""
    head = tl.program_id(1)
    key_head = head // (HEADS // KEY_HEADS)
    run = load_run(runs, tl.program_id(2))
    d = tl.arange(0, BLOCK_K)
    e = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    SLOT: tl.constexpr = HEADS * VALUE_DIM * KEY_DIM
    state += (head * VALUE_DIM + e[:, None]) * KEY_DIM + d[None, :]
    mask = (e < VALUE_DIM)[:, None] & (d < KEY_DIM)[None, :]
    memory = tl.load(state + run.source_slot.to(tl.int64) * SLOT, mask & (run.source_slot > 0), 0.0)
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    for offset in range(run.num_rows):
        row = (run.first_row + offset).to(tl.int64)
        query = tl.load(q + row * Q_STRIDE + key_head * KEY_DIM + d, d < KEY_DIM, 0.0)
        key = tl.load(k + row * K_STRIDE + key_head * KEY_DIM + d, d < KEY_DIM, 0.0)
        write = tl.load(v + row * V_STRIDE + head * VALUE_DIM + e, e < VALUE_DIM, 0.0)
        strength = tl.load(beta + row * HEADS + head).to(tl.float32)
        slot = tl.load(saves + row).to(tl.int64)
        query, key, write = query.to(tl.float32), key.to(tl.float32), write.to(tl.float32)
        memory *= tl.exp(tl.load(log_decay + row * HEADS + head).to(tl.float32))
        if DELTA:
            query *= _inverse_length(query) * KEY_DIM**-0.5
            key *= _inverse_length(key)
            write -= tl.sum(memory * key[None, :], 1)
        memory += (write * strength)[:, None] * key[None, :]
        tl.store(state + slot * SLOT, memory, mask & (slot > 0))
        y = tl.sum(memory * query[None, :], 1).to(out.dtype.element_ty)
        tl.store(out + (row * HEADS + head) * VALUE_DIM + e, y, e < VALUE_DIM)


@triton.jit
def _invert_unit_lower(below: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The inverse of I + `below`, by doubling the diagonal blocks that are already inverted.

    A series in powers of `below` would take fewer products, but overflows when keys repeat.
    """
    SIZE: tl.constexpr = below.shape[0]
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -below, 0.0))
    below = below.to(dtype)
    for level in range(1, SIZE.value.bit_length() - 1):
        corners = tl.where((i ^ j) >> level == 1, -below, 0.0).to(dtype)
        halves = inverse.to(dtype)
        product = tl.dot(halves, corners, input_precision="ieee").to(dtype)
        inverse = tl.dot(product, halves, inverse, input_precision="ieee")
    return inverse


@triton.jit
def scan_prepare_kernel(
    scores: tl.tensor,
    solves: tl.tensor,
    factors: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    runs: tl.tensor,
    blocks: tl.tensor,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DELTA: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """All of one block and head that does not depend on the state. The grid is (heads, blocks).

    `scores` weighs each row's write in the later rows' outputs. `solves` turns the rows' errors
    into their writes, for the delta rule. `factors` has four for each row: on what its query reads
    of the state, on what its key reads, on its write into the next state, and the block's decay.
    """
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    head, block = tl.program_id(0), tl.program_id(1)
    key_head = head // (HEADS // KEY_HEADS)
    run = load_run(runs, tl.load(blocks + block))
    offsets, is_row, _ = rows_of_block(run, block - run.first_block, PAGE)
    rows = (run.first_row + offsets).to(tl.int64)
    d, i = tl.arange(0, BLOCK_K), tl.arange(0, PAGE)
    query = _load_heads(q, rows, is_row, key_head, d, Q_STRIDE, KEY_DIM)
    key = _load_heads(k, rows, is_row, key_head, d, K_STRIDE, KEY_DIM)
    strength = tl.load(beta + rows * HEADS + head, is_row, 0.0).to(tl.float32)
    steps = tl.load(log_decay + rows * HEADS + head, is_row, 0.0).to(tl.float32)
    since_start = tl.cumsum(steps)
    total = tl.sum(tl.where(i == PAGE - 1, since_start, 0.0))
    between = since_start[:, None] - since_start[None, :]
    decays = tl.exp(tl.where(i[:, None] >= i[None, :], between, float("-inf")))

    entry = block.to(tl.int64) * HEADS + head
    square = (entry * PAGE + i[:, None]) * PAGE + i[None, :]
    factors += entry * 4 * PAGE + i
    if DELTA:
        query_scale = _inverse_length(query) * KEY_DIM**-0.5
        key_scale = _inverse_length(key)
        decays *= key_scale[None, :]
        overlaps = tl.dot(key, key.T, input_precision="ieee") * decays
        below = tl.where(i[:, None] > i[None, :], overlaps * (strength * key_scale)[:, None], 0.0)
        # Its entries are small, so float16's longer mantissa serves bfloat16 too.
        inverse = _invert_unit_lower(below, tl.float32 if key.dtype == tl.float32 else tl.float16)
        tl.store(solves + square, (inverse * strength[None, :]).to(key.dtype))
        tl.store(factors + PAGE, tl.exp(since_start) * key_scale)
    else:
        query_scale = tl.full((PAGE,), 1.0, tl.float32)
        key_scale = strength
        decays *= key_scale[None, :]
    products = tl.dot(query, key.T, input_precision="ieee") * query_scale[:, None]
    tl.store(scores + square, (products * decays).to(key.dtype))
    tl.store(factors, tl.exp(since_start) * query_scale)
    tl.store(factors + 2 * PAGE, tl.exp(total - since_start) * key_scale)
    tl.store(factors + 3 * PAGE, tl.exp(total))


@triton.jit
def scan_prefill_kernel(
    out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    scores: tl.tensor,
    solves: tl.tensor,
    factors: tl.tensor,
    state: tl.tensor,
    saves: tl.tensor,
    runs: tl.tensor,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DELTA: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One run's blocks in turn, for part of a head's values. The grid is (parts, heads, runs).

    Tokens lie along the columns, so that each product's first operand is already in registers.
    """
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    head = tl.program_id(1)
    key_head = head // (HEADS // KEY_HEADS)
    run = load_run(runs, tl.program_id(2))
    d, i = tl.arange(0, BLOCK_K), tl.arange(0, PAGE)
    e = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    SLOT: tl.constexpr = HEADS * VALUE_DIM * KEY_DIM
    cells = (head * VALUE_DIM + e[:, None]) * KEY_DIM + d[None, :]
    mask = (e < VALUE_DIM)[:, None] & (d < KEY_DIM)[None, :]
    source = state + run.source_slot.to(tl.int64) * SLOT
    memory = tl.load(source + cells, mask & (run.source_slot > 0), 0.0)
    dtype: tl.constexpr = k.dtype.element_ty
    for block in range(tl.cdiv(run.first_position % PAGE + run.num_rows, PAGE)):
        offsets, is_row, last = rows_of_block(run, block, PAGE)
        rows = (run.first_row + offsets).to(tl.int64)
        entry = (run.first_block + block).to(tl.int64) * HEADS + head
        square = (entry * PAGE + i[:, None]) * PAGE + i[None, :]
        own_factors = factors + entry * 4 * PAGE
        slot = tl.load(saves + run.first_row + last).to(tl.int64)
        decay = tl.load(own_factors + 3 * PAGE)
        query = _load_heads(q, rows, is_row, key_head, d, Q_STRIDE, KEY_DIM)
        key = _load_heads(k, rows, is_row, key_head, d, K_STRIDE, KEY_DIM)
        writes = _load_heads(v, rows, is_row, head, e, V_STRIDE, VALUE_DIM).T.to(tl.float32)
        rounded = memory.to(dtype)
        if DELTA:
            recalled = tl.dot(rounded, key.T, input_precision="ieee")
            errors = writes - recalled * tl.load(own_factors + PAGE + i)[None, :]
            writes = tl.dot(errors.to(dtype), tl.load(solves + square).T, input_precision="ieee")
        y = tl.dot(rounded, query.T, input_precision="ieee") * tl.load(own_factors + i)[None, :]
        y = tl.dot(writes.to(dtype), tl.load(scores + square).T, y, input_precision="ieee")
        writes *= tl.load(own_factors + 2 * PAGE + i)[None, :]
        memory = tl.dot(writes.to(dtype), key, memory * decay, input_precision="ieee")
        outputs = out + (rows[:, None] * HEADS + head) * VALUE_DIM + e[None, :]
        tl.store(outputs, y.to(dtype).T, is_row[:, None] & (e < VALUE_DIM)[None, :])
        if slot > 0:
            tl.store(state + slot * SLOT + cells, memory, mask)


def scan(out: Tensor, recurrence: Recurrence, state: Tensor, tables: RunTables) -> None:
    """The GPU path of `gated_delta_rule` and of `selective_scan`."""
    gpu = Gpu.of(out.device)
    q, k, v = map(with_dense_rows, (recurrence.q, recurrence.k, recurrence.v))
    gates = (recurrence.log_decay.contiguous(), recurrence.beta.contiguous())
    _, key_heads, key_dim = k.shape
    _, heads, value_dim = v.shape
    block_k = max(16, triton.next_power_of_2(key_dim))
    of_keys = {
        "Q_STRIDE": q.stride(0),
        "K_STRIDE": k.stride(0),
        "HEADS": heads,
        "KEY_HEADS": key_heads,
        "KEY_DIM": key_dim,
        "DELTA": recurrence.is_delta_rule,
        "BLOCK_K": block_k,
    }
    of_values = {"V_STRIDE": v.stride(0), "VALUE_DIM": value_dim}

    launch(
        scan_decode_kernel, (triton.cdiv(value_dim, _DECODE_VALUES), heads, len(tables.decodes)),
        gpu, out, q, k, v, *gates, state, tables.saves, tables.decodes,
        **of_keys, **of_values, BLOCK_V=_DECODE_VALUES, num_warps=2,
    )  # fmt: skip
    if not len(tables.prefills):
        return

    num_blocks = len(tables.blocks)
    scores = k.new_empty(num_blocks, heads, PAGE_SIZE, PAGE_SIZE)
    solves = torch.empty_like(scores) if recurrence.is_delta_rule else None
    factors = k.new_empty(num_blocks, heads, 4, PAGE_SIZE, dtype=torch.float32)
    # Without tensor cores, float32 needs more registers.
    block_v, warps = (64, 4) if k.element_size() == 2 else (16, 8)
    stage_bytes = PAGE_SIZE * (2 * block_k + 2 * PAGE_SIZE + block_v) * k.element_size()
    launch(
        scan_prepare_kernel, (heads, num_blocks), gpu,
        scores, solves, factors, q, k, *gates, tables.prefills, tables.blocks,
        **of_keys, PAGE=PAGE_SIZE, num_warps=warps, num_stages=1,
    )  # fmt: skip
    launch(
        scan_prefill_kernel, (triton.cdiv(value_dim, block_v), heads, len(tables.prefills)), gpu,
        out, q, k, v, scores, solves, factors, state, tables.saves, tables.prefills,
        **of_keys, **of_values, PAGE=PAGE_SIZE, BLOCK_V=block_v,
        num_warps=warps, num_stages=2 if 3 * stage_bytes <= gpu.shared_memory else 1,
    )  # fmt: skip
