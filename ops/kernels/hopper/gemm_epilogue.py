"""What becomes of a task's finished product: biases, gains, the SwiGLU, and the store."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ..blocks import apply_gate, load_spans, pick, pick_descriptor
from ..columns import bias_column, gain_column
from .gemm_tasks import Adapters, Problem, Task, Tiles, columns_of, rows_of
from .pipeline import one_each, row_major_layout
from .renamed import tma_store


@gluon.jit
def _split_columns(block: gl.tensor) -> gl.tuple:
    """The left half and the right. A thread holds the same places of both."""
    ROWS: gl.constexpr = block.shape[0]
    HALF: gl.constexpr = block.shape[1] // 2
    return gl.split(block.reshape([ROWS, 2, HALF]).permute((0, 2, 1)))


@gluon.jit
def _by_column(vector: gl.tensor, mask: gl.tensor, total: gl.tensor) -> gl.tensor:
    """Load a value for each column, and spread it over the threads that hold that column."""
    LAYOUT: gl.constexpr = gl.SliceLayout(0, total.type.layout)
    return gl.convert_layout(gl.load(vector, mask, 0.0), LAYOUT).to(gl.float32)[None, :]


@gluon.jit
def _add_vectors(
    total: gl.tensor,
    slice_id: gl.tensor,
    task: Task,
    tiles: Tiles,
    biases: gl.tuple,
    problem: Problem,
    adapters: Adapters,
    BUILD: gl.constexpr,
) -> gl.tensor:
    """Apply the bias, and then the adapters' own gains and biases, which few of them have."""
    own = gl.arange(0, BUILD.block_n, one_each(gl.num_warps()))
    n, n_mask = columns_of(task, problem, own)
    if biases is not None:
        bias = pick(slice_id, biases) + task.expert * problem.expert_stride + task.first_column
        total += _by_column(bias + own, n_mask, total)
    if BUILD.vectors and tiles.begin < tiles.end:
        m, m_mask = rows_of(task, problem, BUILD, gl.SliceLayout(1, total.type.layout))
        first_tile, end_tile = load_spans(
            adapters.spans, m // BUILD.rows_per_span, m_mask, adapters.num_tiles, adapters.width
        )
        for tile in range(tiles.begin, tiles.end):
            entry = pick(slice_id, adapters.tile_tables) + tile * adapters.table_stride
            uses = ((first_tile <= tile) & (tile < end_tile))[:, None]
            scale = gl.load(adapters.scales + tile)
            gain_at, bias_at = gl.load(gain_column(entry)), gl.load(bias_column(entry))
            if gain_at >= 0:
                gain = scale * _by_column(adapters.b + gain_at + n, n_mask, total)
                total = gl.where(uses, total * (1 + gain), total)
            if bias_at >= 0:
                shift = scale * _by_column(adapters.b + bias_at + n, n_mask, total)
                total = gl.where(uses, total + shift, total)
    return total


@gluon.jit
def finish(
    total: gl.tensor,
    task: Task,
    tiles: Tiles,
    biases: gl.tuple,
    problem: Problem,
    adapters: Adapters,
    BUILD: gl.constexpr,
) -> gl.tensor:
    """A block of the output, from its product. `tiles` are those that may have gains or biases."""
    if BUILD.halves == 1:
        result = _add_vectors(total, task.slice_id, task, tiles, biases, problem, adapters, BUILD)
    else:
        gate, up = _split_columns(total)
        gate = _add_vectors(gate, 0, task, tiles, biases, problem, adapters, BUILD)
        up = _add_vectors(up, 1, task, tiles, biases, problem, adapters, BUILD)
        result = apply_gate(gate, up)
    return result


@gluon.jit
def store(
    result: gl.tensor,
    ys: gl.tuple,
    y_strides: gl.tuple,
    task: Task,
    problem: Problem,
    BUILD: gl.constexpr,
) -> None:
    """Store a block by the threads themselves, whose rows may lie anywhere."""
    LAYOUT: gl.constexpr = row_major_layout(BUILD.block_n, gl.num_warps())
    y = pick(task.slice_id, ys)
    result = result.to(y.dtype.element_ty)
    m, m_mask = rows_of(task, problem, BUILD, gl.SliceLayout(1, LAYOUT))
    result = gl.convert_layout(result, LAYOUT)
    n = task.first_column // 16 * 16 + gl.arange(0, BUILD.block_n, gl.SliceLayout(0, LAYOUT))
    y_rows = y + m.to(gl.int64) * pick(task.slice_id, y_strides)
    mask = m_mask[:, None] & (n < pick(task.slice_id, problem.sizes))[None, :]
    gl.store(y_rows[:, None] + n[None, :], result, mask)


@gluon.jit
def copy_out(
    result: gl.tensor, ys: gl.tuple, staged: gl.shared_memory_descriptor, task: Task
) -> None:
    """Store a block by the copy engine, while the next task begins."""
    y = pick_descriptor(task.slice_id, ys)
    result = result.to(staged.dtype)
    pieces = _split_columns(result) if result.shape[1] > staged.shape[1] else (result,)
    for piece in gl.static_range(len(pieces)):
        tma.store_wait(0)
        staged.store(pieces[piece])
        fence_async_shared()
        at = [task.first_row, task.first_column + piece * staged.shape[1]]
        tma_store(y, at, staged)
