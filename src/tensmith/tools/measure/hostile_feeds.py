"""Hostile variants of a model's inputs. Only its data varies: masks, indices and whatever sets a size stay."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tensmith import hostile
from tensmith.frontend.source import Source
from tensmith.frontend.structure import all_nodes, names_read
from tensmith.tools.measure.feeds import Feeds

NEAR_BASELINE = "values near what the model subtracts"

# From which operand on an operator reads sizes, places or a number of turns. A million there may never finish.
_STEERED_FROM = {
    **dict.fromkeys(["Range", "ConstantOfShape", "Loop", "AffineGrid", "HannWindow", "HammingWindow"], 0),
    **dict.fromkeys(["Resize", "Upsample", "Reshape", "Expand", "Tile", "Pad", "OneHot", "Slice", "Split", "TopK"], 1),
    **dict.fromkeys(["RoiAlign", "MaxRoiPool", "GridSample", "Dropout"], 1),
}
_INDEXED_FROM = dict.fromkeys(["Gather", "GatherElements", "GatherND"], 1)
_KEEPING_VALUES = ("Identity", "Cast", "Unsqueeze", "Squeeze", "Reshape", "Flatten")


def hostile_feeds(source: Source, feeds: Feeds, draw: int = 0) -> Iterator[tuple[str, Feeds]]:
    """Each kind's name and inputs. Each `draw` rounds differently. `feeds` are not changed."""
    steering, indexing = _reaching(source, _STEERED_FROM), _reaching(source, _INDEXED_FROM)
    data = {name: x for name, x in feeds.items() if name not in steering and _is_data(name, x)}
    # One table may hold both measurements and categories, which are its columns of whole numbers.
    kept = {name: name in indexing and (x == np.round(x)).all(tuple(range(x.ndim - 1))) for name, x in data.items()}
    data = {name: x for name, x in data.items() if not np.all(kept[name])}
    if not data:
        return
    largest = max(data, key=lambda name: data[name].size)
    for kind in hostile.KINDS:
        # One seed gives equal units and blanks to inputs that are compared, but must not make them equal.
        varied = {
            name: np.where(kept[name], x, hostile.variant(kind, x * 1.37**draw, place if kind == hostile.WHOLE else 0))
            for place, (name, x) in enumerate(data.items())
            if name == largest or kind not in (hostile.HUGE, hostile.NAN)
        }
        yield kind, {**feeds, **varied}
    if near := _near_baselines(source, data, draw):
        yield NEAR_BASELINE, {**feeds, **{name: np.where(kept[name], data[name], x) for name, x in near.items()}}


def _is_data(name: str, x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.size > 1 and "mask" not in name.lower()


def _reaching(source: Source, operands: Mapping[str, int]) -> set[str]:
    """The names whose values, and not only their shapes, reach one of those operands."""
    proto = source.outline.proto
    nodes = list(all_nodes(proto.graph.node))
    producers = {name: node for node in nodes for name in node.output}
    steers_inside = any(node.op_type in operands for f in proto.functions for node in all_nodes(f.node))
    local = {function.name for function in proto.functions if steers_inside}
    waiting: list[str] = []
    for node in nodes:
        if node.op_type == "Loop" and "Loop" in operands:  # Without a count, any value may keep it turning.
            waiting += node.input[:1] if any(node.input[:1]) else names_read(node)
        elif node.op_type in operands or node.op_type in local:
            waiting += node.input[operands.get(node.op_type, 0) :]
    reached: set[str] = set()
    while waiting:
        if (name := waiting.pop()) and name not in reached:
            reached.add(name)
            if name in producers and producers[name].op_type not in ("Shape", "Size"):
                waiting += names_read(producers[name])
    return reached


def _near_baselines(source: Source, data: Feeds, draw: int) -> Feeds:
    """A model that takes a constant from an input expects values near it, which no other offset would meet."""
    source = source.outline
    graph = source.proto.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    origins, near = {name: name for name in data}, {}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        name = next((origins[name] for name in node.input[:2] if name in origins), None)
        if name is None or name in near:
            continue
        if node.op_type in _KEEPING_VALUES:
            origins[node.output[0]] = name
        operands = {"Sub": node.input, "Add": node.input, "BatchNormalization": node.input[3:4]}.get(node.op_type, ())
        for baseline in (source.array(constants[each]) for each in operands if each in constants):
            x = data[name]
            if node.op_type == "BatchNormalization":
                baseline = baseline.reshape(-1, *[1] * (x.ndim - 2))
            while baseline.ndim and len(baseline) == 1:
                baseline = baseline[0]
            if baseline.ndim > x.ndim or any(a not in (1, b) for a, b in zip(baseline.shape[::-1], x.shape[::-1])):  # noqa: B905
                baseline = np.asarray(baseline.mean() if baseline.size else 0)
            noise = np.random.default_rng(draw).standard_normal(x.shape)
            near[name] = (noise - baseline if node.op_type == "Add" else noise + baseline).astype(x.dtype)
    return near
