"""The menu of layers. Each is about the smallest at which some fast method is chosen, so that checks stay cheap."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Dense:
    positions: tuple  # The batch first.
    channels: int
    columns: int
    op: str = "MatMul"

    channel_axis = -1

    def shape(self, channels, positions):
        return [*positions, channels]

    def each_channel(self, values):
        return values

    def weights(self, b, channels):
        return b.filters(self.columns, channels)

    def apply(self, b, x, w, bias=None):
        if self.op == "MatMul" or x.rank != 2:
            y = b.op("MatMul", x, w.T)
            return y if bias is None else b.op("Add", y, bias)
        transposed, biases = b.pick(0, 1), [] if bias is None else [bias]
        return b.op("Gemm", x, w if transposed else w.T, *biases, transB=transposed, alpha=b.pick(1.0, 1.0, 1.0, 0.3))

    def then(self, b):
        """A layer to follow this one."""
        return replace(self, columns=b.pick(self.columns, 8))


@dataclass(frozen=True)
class Convolution:
    positions: tuple
    channels: int
    columns: int
    kernel: tuple
    stride: int = 1
    dilation: int = 1
    padding: str = "same"  # Or "none", or "causal".
    is_depthwise: bool = False

    channel_axis = 1

    def shape(self, channels, positions):
        return [positions[0], channels, *positions[1:]]

    def each_channel(self, values):
        return np.reshape(values, (-1, *[1] * len(self.kernel)))

    def weights(self, b, channels):
        return b.filters(self.columns, 1 if self.is_depthwise else channels, *self.kernel)

    def apply(self, b, x, w, bias=None):
        spans = [0 if self.padding == "none" else (taps - 1) * self.dilation for taps in self.kernel]
        before = [span if self.padding == "causal" else span // 2 for span in spans]
        return b.op(
            "Conv",
            x,
            w,
            *([] if bias is None else [bias]),
            pads=[*before, *(span - first for span, first in zip(spans, before, strict=True))],
            strides=[self.stride] * len(spans),
            dilations=[self.dilation] * len(spans),
            group=self.columns if self.is_depthwise else 1,
        )

    def then(self, b):
        return replace(self, kernel=b.pick(self.kernel, (1,) * len(self.kernel)), stride=1, padding="same")


# Strassen, or pairing where the processor has it.
LARGE = (
    Dense((67,), 256, 256),
    Dense((67,), 256, 256, "Gemm"),
    Dense((2, 35), 256, 256),
    Convolution((1, 8, 9), 256, 256, (1, 1)),
    Convolution((1, 15, 17), 32, 256, (3, 3), stride=2),
)
# Pairing. The last two widen and narrow, which makes some rules pay.
MIDDLING = (
    Dense((37,), 75, 131, "Gemm"),
    Convolution((2, 41), 24, 64, (5,), stride=2),
    Dense((2, 9), 64, 128),
    Dense((2, 35), 192, 24),
)
WINOGRAD = (
    Convolution((2, 13, 15), 24, 24, (3, 3)),
    Convolution((1, 18, 21), 19, 29, (3, 3), padding="none"),
    Convolution((2, 6, 6), 32, 32, (3, 3)),
    Convolution((1, 16, 16), 16, 24, (5, 5)),
    Convolution((1, 16, 23), 24, 24, (3, 3), dilation=2),
    Convolution((2, 61), 48, 48, (3,)),
    Convolution((2, 93), 24, 24, (15,), padding="causal"),
    Convolution((1, 120), 32, 32, (9,), dilation=3),
    Convolution((1, 4, 7, 8), 12, 16, (3, 3, 3)),
)
# The first layer of a chain that runs in bands.
BANDS = (Convolution((1, 24, 29), 8, 48, (1, 1)),)
