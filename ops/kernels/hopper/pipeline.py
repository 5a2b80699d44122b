"""A ring of stages in shared memory, which a loader fills and consumers empty."""

import functools
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .renamed import reinterpret


class Ring(NamedTuple):
    """Each stage's two barriers. Both sides count their turns, and turn t takes stage t % n."""

    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


@gluon.jit
def new_ring(STAGES: gl.constexpr, LOADS: gl.constexpr, CONSUMERS: gl.constexpr) -> Ring:
    """A stage is full after so many loads, and empty once so many consumers have released it."""
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=LOADS)
        mbarrier.init(emptied.index(stage), count=CONSUMERS)
    return Ring(filled, emptied)


@gluon.jit
def stage_of(ring: Ring, turn: gl.tensor) -> gl.tensor:
    return turn % ring.filled.shape[0]


@gluon.jit
def wait_until_empty(ring: Ring, turn: gl.tensor) -> gl.tensor:
    """The loader's stage for this turn. A new barrier counts as past the phase before its first."""
    stage = stage_of(ring, turn)
    mbarrier.wait(ring.emptied.index(stage), (turn // ring.filled.shape[0] & 1) ^ 1)
    return stage


@gluon.jit
def wait_until_full(ring: Ring, turn: gl.tensor) -> gl.tensor:
    """A consumer's stage for this turn."""
    stage = stage_of(ring, turn)
    mbarrier.wait(ring.filled.index(stage), turn // ring.filled.shape[0] & 1)
    return stage


@gluon.jit
def release(ring: Ring, turn: gl.tensor) -> None:
    """Tell the loader that this consumer has finished with a turn's stage."""
    mbarrier.arrive(ring.emptied.index(stage_of(ring, turn)))


class Mailbox(NamedTuple):
    """A ring through which the loader tells consumers a few integers at a time."""

    ring: Ring
    letters: gl.shared_memory_descriptor


@gluon.jit
def new_mailbox(CONSUMERS: gl.constexpr) -> Mailbox:
    letters = gl.allocate_shared_memory(gl.int32, [4, 16], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Mailbox(new_ring(4, 1, CONSUMERS), letters)


@gluon.jit
def _letter_places() -> gl.tensor:
    """Every thread holds a whole letter, so that picking from it moves nothing."""
    WARPS: gl.constexpr = gl.num_warps()
    return gl.arange(0, 16, gl.BlockedLayout([16], [32], [WARPS], [0]))


@gluon.jit
def send(mailbox: Mailbox, turn: gl.tensor, numbers: gl.tuple) -> None:
    places = _letter_places()
    letter = gl.zeros_like(places)
    for place in gl.static_range(len(numbers)):
        letter = gl.where(places == place, numbers[place], letter)
    stage = wait_until_empty(mailbox.ring, turn)
    mailbox.letters.index(stage).store(letter)
    mbarrier.arrive(mailbox.ring.filled.index(stage))


@gluon.jit
def receive(mailbox: Mailbox, turn: gl.tensor, COUNT: gl.constexpr) -> gl.tuple:
    places = _letter_places()
    letter = mailbox.letters.index(wait_until_full(mailbox.ring, turn)).load(places.type.layout)
    release(mailbox.ring, turn)
    numbers: gl.tuple = ()
    for place in gl.static_range(COUNT):
        numbers += (gl.sum(gl.where(places == place, letter, 0), 0),)
    return numbers


@gluon.jit
def view(
    stage: gl.shared_memory_descriptor, ROWS: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The same memory, as a stack of smaller matrices of 16-bit numbers."""
    LAYOUT: gl.constexpr = matrix_layout(COLUMNS)
    COUNT: gl.constexpr = stage.numel // (ROWS * COLUMNS)
    return reinterpret(stage, stage.dtype, [COUNT, ROWS, COLUMNS], LAYOUT)


@gluon.jit
def new_stages(source: gl.tensor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for so many blocks of a tensor descriptor."""
    return gl.allocate_shared_memory(source.dtype, [STAGES] + source.block_shape, source.layout)


@gluon.jit
def stage_by_hand(block: gl.tensor) -> gl.shared_memory_descriptor:
    """Put a block of 16-bit numbers where the tensor cores can read it."""
    layout: gl.constexpr = matrix_layout(block.shape[1])
    staged = gl.allocate_shared_memory(block.dtype, block.shape, layout, block)
    fence_async_shared()
    return staged


@gluon.constexpr_function
def matrix_layout(columns: int, rank: int = 2) -> gl.NVMMASharedLayout:
    """How tensor cores expect 16-bit rows in shared memory: in panels of up to 64 columns."""
    return gl.NVMMASharedLayout(min(2 * columns, 128), 16, rank)


@gluon.constexpr_function
def accumulator_layout(columns: int, warps: int) -> gl.NVMMADistributedLayout:
    """How the warps hold a product, of which each takes 16 rows at a time."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.jit
def new_accumulator(ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, accumulator_layout(COLUMNS, gl.num_warps()))


@gluon.constexpr_function
def one_each(warps: int) -> gl.BlockedLayout:
    """A vector's layout, with an element for each thread. A short one repeats in every warp."""
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.constexpr_function
def row_major_layout(columns: int, warps: int) -> gl.BlockedLayout:
    """A layout in which each thread loads or stores 16 bytes of a 16-bit row."""
    threads = min(columns // 8, 32)
    return gl.BlockedLayout([1, 8], [32 // threads, threads], [warps, 1], [1, 0])


@functools.cache
def _described_layout(columns: int, rank: int) -> gl.NVMMASharedLayout:
    """Remembered, since attention describes three tensors in each layer of a step with prompts."""
    return matrix_layout(columns, rank)


def describe(tensor: Tensor, *block: int) -> TensorDescriptor:
    """A 16-bit tensor as the copy engine takes it, in blocks that tensor cores can read."""
    layout = _described_layout(block[-1], len(block))
    return TensorDescriptor.from_tensor(tensor, list(block), layout)
