"""What every generator is given, and what it gives back."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from tensmith.backends.abi import BaseCode, BaseTarget
from tensmith.graph import sizes
from tensmith.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from tensmith.graph.sizes import Size
from tensmith.runtime.device.vendors import Hardware
from tensmith.schedule.storage import Buffer


@dataclass(frozen=True)
class Target(BaseTarget):
    hardware: Hardware
    precision: str = "fp32"
    is_plain: bool = False  # Then no tile that sets the order of a sum is chosen by the number of rows.
    narrowed: Mapping[Buffer, Buffer] = field(default_factory=dict)  # Float32 buffers that are kept in 16 bits.
    roomy: Mapping[Buffer, Size] = field(default_factory=dict)  # The elements that a stream's cache may span.
    ruled_out: Mapping[str, str] = field(default_factory=dict)  # The reason against each of some methods.

    def uses_tensor_cores(self, dtype: DType) -> bool:
        return self.hardware.tensor_cores and (dtype != FLOAT32 or self.precision == "tf32")

    @property
    def factor_type(self) -> DType:
        """What the operands of a float product are rounded to."""
        return {"fp16": FLOAT16, "bf16": BFLOAT16}.get(self.precision, FLOAT32)


@dataclass(frozen=True)
class Code(BaseCode):
    """The body of a kernel. Each task is one Triton program.

    The first argument is for the runtime: a bound on the kernel's indices. The others are named a1, a2...
    """

    lines: tuple[str, ...]
    warps: int
    stages: int


def only_if(condition: Size, codes: Iterable[Code]) -> list[Code]:
    """They have no tasks for other shapes."""
    return [replace(code, tasks=sizes.select(condition, code.tasks, 0)) for code in codes]


def power_of_two(count: int, least: int, most: int) -> int:
    """The first that reaches `count`, within limits."""
    return min(max(1 << max(count - 1, 0).bit_length(), least), most)


def snug(extent: int, most: int) -> int:
    """The longest tile that leaves at most a quarter of its lanes idle."""
    length = power_of_two(extent, 1, most)
    while length > 16 and -(-extent // length) * length * 3 > extent * 4:
        length //= 2
    return length
