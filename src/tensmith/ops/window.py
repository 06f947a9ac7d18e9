"""The geometry of a sliding window, shared by convolution and pooling."""

from dataclasses import dataclass
from typing import TypedDict

from tensmith.errors import ModelError
from tensmith.graph import facts, sizes
from tensmith.graph.expr import Expr, Operand, when
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.tensor import Tensor

Steps = tuple[int, ...]  # One for each spatial axis, and never symbolic.


class Geometry(TypedDict):
    """The attributes of every operator over a window. Their defaults and automatic padding are already filled in."""

    strides: Steps
    dilations: Steps
    pads: Shape


@dataclass(frozen=True)
class Window:
    kernel: Shape
    strides: Steps
    dilations: Steps
    pads: Shape  # The start of every spatial axis, then the end of every one.

    def __post_init__(self) -> None:
        if not len(self.kernel) == len(self.strides) == len(self.dilations) == len(self.pads) / 2:
            raise ModelError("its kernel, strides, dilations and pads are for different numbers of axes")
        if any(sizes.bounds(n)[1] < 1 for n in (*self.kernel, *self.strides, *self.dilations)):
            raise ModelError("its kernel, strides and dilations must be positive")

    @property
    def starts(self) -> Shape:
        return self.pads[: len(self.kernel)]

    @property
    def ends(self) -> Shape:
        return self.pads[len(self.kernel) :]

    @property
    def spans(self) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    def output(self, extents: Shape, ceil_mode: int = 0) -> Shape:
        if len(extents) != len(self.kernel):
            raise ModelError(f"its window has {len(self.kernel)} axes, but its input has {len(extents)} spatial axes")
        counts = []
        for n, span, stride, start, end in zip(extents, self.spans, self.strides, self.starts, self.ends, strict=True):
            count = (n + start + end - span + (stride - 1 if ceil_mode else 0)) // stride + 1
            if ceil_mode:  # A window may overhang, but may not start in the end padding.
                count -= sizes.at_least((count - 1) * stride, n + start)
            facts.require(sizes.at_least(count, 0), "an axis of size {} is too small for a window of {}", n, span)
            counts.append(count)
        return tuple(counts)

    def source(self, position: Shape, tap: Shape) -> Shape:
        """The input position that an output position reads at one tap. It may lie in the padding."""
        axes = zip(position, tap, self.strides, self.dilations, self.starts, strict=True)
        return tuple(i * stride + k * dilation - start for i, k, stride, dilation, start in axes)

    def covers(self, source: Shape, extents: Shape, overhang: int = 0) -> Size:
        """Whether a position from `source` is an element of the input. Sides without padding are not tested."""
        tests = []
        for i, n, start, end in zip(source, extents, self.starts, self.ends, strict=True):
            tests += [sizes.at_least(i, 0) if start != 0 else 1, sizes.less(i, n) if end != 0 or overhang else 1]
        return sizes.all_of(*tests)

    def read(self, x: Tensor, plane: Shape, position: Shape, tap: Shape, fill: Operand, overhang: int = 0) -> Expr:
        """What one tap sees of a plane, which is a batch index and a channel. The padding holds `fill`."""
        source = self.source(position, tap)
        return when(self.covers(source, x.shape[2:], overhang), x[(*plane, *source)].widened(), fill)
