"""What a launch costs, in cycles of one core.

The rates are estimates, from the published figures of an A100 and an H100. None has been measured, and `tune` is
there to overrule them.
"""

from tensmith.backends.triton.abi import Target
from tensmith.graph import sizes
from tensmith.graph.dtypes import DType
from tensmith.graph.sizes import Size

CYCLES_A_SECOND = 1.7e9
LAUNCH = 2000  # From the end of one kernel of a graph to the start of the next.
FETCH = 700  # Until a load that nothing hides has arrived.
START = 2 * FETCH  # A block waits for its first operands, and then for those of its epilogue.
STALL = 100  # Barriers and waits in each step of a loop that fetches ahead.
# In a cycle, for each core.
CACHE_BYTES, MEMORY_BYTES = 48, 12
SHARED_CACHE_BYTES = 20  # While no two cores want the same bytes, or for stores.
OPERATIONS = 64  # Half of the peak: loads and index arithmetic take the rest.
TENSOR_CORE_BYTES = 4096  # Multiply-adds, times the bytes of an operand.
# Blocks of four warps that a core holds at once, unless they fill its shared memory first.
RESIDENT, SHARED_BYTES = 8, 160 << 10


def multiplying(count: int, dtype: DType, target: Target) -> int:
    return count // (TENSOR_CORE_BYTES // dtype.itemsize if target.uses_tensor_cores(dtype) else OPERATIONS)


def launch_time(blocks: Size, busy: Size, waiting: Size, target: Target, resident: int = RESIDENT) -> Size:
    """A block keeps its core `busy`, and spends other time `waiting`, which the blocks beside it can use.

    A launch that leaves over a quarter of the cores idle counts a quarter more. Its few blocks bear every delay alone.
    """
    cores = target.hardware.cores
    each = sizes.ceildiv(blocks, cores)
    time = LAUNCH + each * busy + sizes.ceildiv(each, resident) * (START + waiting)
    return sizes.select(sizes.less(4 * blocks, 3 * cores), time * 5 // 4, time)


def pass_time(count: Size, target: Target) -> Size:
    """Of a kernel that moves that many bytes, from the cache and with every core."""
    return LAUNCH + START + count // (SHARED_CACHE_BYTES * target.hardware.cores)


def quickest(times: list[Size]) -> list[Size]:
    """For each, the condition that it is the first of the least."""
    return [
        sizes.all_of(*(sizes.at_least(other, time + (n < place)) for n, other in enumerate(times)))
        for place, time in enumerate(times)
    ]
