"""MaxRoiPool: the bounds of each bin, and then the maximum within them."""

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import reader
from tensmith.frontend.read.procedures import procedure
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, FLOAT64, INT64
from tensmith.graph.nodes import Type, Value, size_constant
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, cast, narrow, reshape, transpose
from tensmith.ops.indexing import require_indexable


def _bins(first: Value, last: Value, count: int, extent: Size) -> tuple[Value, Value]:
    """Where each bin of each box starts and ends along one axis, as (boxes, bins)."""
    width = apply("Div", apply("Max", apply("Add", apply("Sub", last, first), 1), 1), count)
    edges = apply("Mul", cast(apply("Range", start=0, limit=count + 1, delta=1), FLOAT32), width)
    limit = size_constant([extent], (), INT64)
    starts, ends = (
        apply(
            "Min", apply("Max", cast(apply("Add", apply(rounding, narrow(edges, 1, n, count)), first), INT64), 0), limit
        )
        for n, rounding in enumerate(("Floor", "Ceil"))
    )
    return starts, ends


def _taps(starts: Value, ends: Value, count: Size) -> Value:
    """(boxes, bins, count) pixels. A short bin repeats its last, which no maximum minds."""
    starts, ends = (reshape(x, *x.shape, 1) for x in (starts, ends))
    places = apply("Add", starts, apply("Range", start=0, limit=count, delta=1))
    return apply("Max", apply("Min", places, apply("Sub", ends, 1)), 0)


def _gathered_maxima(
    scope: Scope,
    pixels: Value,
    image: Value,
    rows: tuple[Value, Value],
    columns: tuple[Value, Value],
    spans: list[Value],
) -> Value:
    """The same without a kernel of its own: every bin reads as many pixels as the largest has."""
    (images, height, width, channels), (boxes, down), across = pixels.shape, spans[0].shape, spans[1].shape[1]
    longest = apply("Concat", *(reshape(apply("ReduceMax", span, axes=(0, 1)), 1) for span in spans), axis=0)
    tall, wide = (sizes.maximum(n, 0) for n in scope.sizes_of(apply("Max", longest, 0)))
    lines = apply(
        "Add", apply("Mul", reshape(image, boxes, 1, 1), size_constant([height], (), INT64)), _taps(*rows, tall)
    )
    lines = reshape(apply("Mul", lines, size_constant([width], (), INT64)), boxes, down, 1, tall, 1)
    places = apply("Add", lines, reshape(_taps(*columns, wide), boxes, 1, across, 1, wide))
    found = apply("Gather", reshape(pixels, images * height * width, channels), places)
    return apply("ReduceMax", found, axes=(3, 4), keepdims=0)


@reader("MaxRoiPool")
def max_roi_pool(
    x: Value, rois: Value, *, scope: Scope, pooled_shape: tuple[int, ...], spatial_scale: float = 1.0
) -> Value:
    if (x.rank, rois.rank, len(pooled_shape)) != (4, 2, 2) or min(pooled_shape) < 1:
        raise ModelError("it needs images of rank 4, a matrix of boxes, and two positive numbers of bins")
    facts.same(rois.shape[1], 5, "the numbers given and needed for a box")
    (images, channels, height, width), boxes, (down, across) = x.shape, rois.shape[0], pooled_shape
    scaled = apply("Mul", cast(rois, FLOAT32), spatial_scale)
    corners = apply("Mul", apply("Floor", apply("Add", apply("Abs", scaled), 0.5)), apply("Sign", scaled))
    left, top, right, bottom = (narrow(corners, 1, n, 1) for n in range(1, 5))
    rows, columns = _bins(top, bottom, down, height), _bins(left, right, across, width)
    image = apply("CheckPositions", cast(narrow(rois, 1, 0, 1), INT64), extent=images)
    require_indexable(images, (boxes,))
    pixels, spans = transpose(x, 0, 2, 3, 1), [apply("Sub", ends, starts) for starts, ends in (rows, columns)]
    if x.dtype == FLOAT64 or scope.context.on_device:
        peaks = _gathered_maxima(scope, pixels, image, rows, columns, spans)
    else:
        kind, work = Type(FLOAT32, (boxes, down, across, channels)), boxes * height * width * channels
        (peaks,) = procedure(scope, "BinMaxima", [cast(pixels, FLOAT32), image, *rows, *columns], [kind], work)
    shortest = apply("Min", reshape(spans[0], boxes, down, 1, 1), reshape(spans[1], boxes, 1, across, 1))
    return cast(transpose(apply("Where", apply("Greater", shortest, 0), peaks, 0), 0, 3, 1, 2), x.dtype)
