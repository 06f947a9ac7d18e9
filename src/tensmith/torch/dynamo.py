"""Keeps down the number of graphs that Dynamo hands over, and tells when one is only a special case of another."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

_SYMBOLIC = (torch.SymInt, torch.SymBool)


def retrace_for_all_sizes(ports: Sequence[Any]) -> None:
    """Dynamo fixes every size until it has seen it change. This tells it that they have, and has it start again."""
    config = torch._dynamo.config
    if not (config.automatic_dynamic_shapes and config.assume_static_by_default):  # The user has chosen.
        return
    news = False
    try:
        from torch._dynamo import exc, pgo, symbolic_convert

        frame = symbolic_convert.InstructionTranslator.current_tx()
        for port in ports:
            name, rank = port.meta["grapharg"].source.name, port.meta["example_value"].ndim
            name = name() if callable(name) else name
            seen = pgo.update_automatic_dynamic(frame, name, pgo.FrameStateSizeEntry())
            news |= not all(map(seen.is_size_dynamic, range(rank)))
            pgo.update_automatic_dynamic(frame, name, pgo.FrameStateSizeEntry.make_size((pgo.auto_dynamic,) * rank))
        restart, forget = exc.TensorifyScalarRestartAnalysis, frame.speculation_log.clear
    except (
        ImportError,
        AttributeError,
        KeyError,
        TypeError,
    ):  # None of this is public. Without it there are more graphs.
        return
    if news:
        forget()  # Where the graph may break, since arithmetic on sizes now becomes part of it.
        raise restart  # The only kind that a back end may raise.


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, _SYMBOLIC) else size


def evaluated(size: Any, symbols: Mapping[Any, Any]) -> Any:
    """A number, if all of its symbols are numbers."""
    found = expression(size).xreplace(symbols) if isinstance(size, _SYMBOLIC) else size
    return int(found) if getattr(found, "is_Integer", False) else found


def is_case_of(special: Any, general: Any) -> bool:
    """Whether two graphs do the same, with the same shapes throughout, once one has the other's sizes.

    Dynamo makes a new graph for a size of 1, and whenever Python has compared a size, even to no effect.
    """
    ours, theirs = (
        [x for node in each.graph.find_nodes(op="placeholder") if torch.is_tensor(x := node.meta["example_value"])]
        for each in (special, general)
    )
    pairs = (pair for x, y in zip(theirs, ours, strict=False) for pair in zip(x.shape, y.shape, strict=False))
    symbols = {expression(a): expression(b) for a, b in pairs if getattr(expression(a), "is_Symbol", False)}
    listing = _listing(general, symbols)
    return listing is not None and listing == _listing(special, None)


def _listing(graph: Any, symbols: Mapping[Any, Any] | None) -> list[Any] | None:
    """The work on tensors, with the arithmetic on sizes done. None if that does not tell all about the graph."""
    lines: list[Any] = []
    meanings: dict[Any, Any] = {}

    def described(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x.dtype, x.device, [described(size) for size in x.shape]
        return evaluated(x, symbols or {}) if isinstance(x, (int, *_SYMBOLIC)) else type(x)

    for node in graph.graph.nodes:
        value = node.meta.get("example_value")
        leaves = list(value) if isinstance(value, torch.Size) else pytree.tree_leaves(value)
        if node.op in ("get_attr", "call_module"):
            return None
        if isinstance(value, (int, torch.Size, *_SYMBOLIC)):
            free = {s for size in leaves for s in getattr(expression(size), "free_symbols", ())}
            if symbols is not None and not free <= symbols.keys():
                return None
            meanings[node] = tuple(map(described, leaves)) if isinstance(value, torch.Size) else described(value)
            continue
        # As text, since 1, 1.0 and True are equal.
        arguments = repr(torch.fx.node.map_arg((node.args, node.kwargs), meanings.__getitem__))
        lines.append((node.op == "placeholder" or node.target, arguments, list(map(described, leaves))))
        meanings[node] = f"%{len(lines)}"
    return lines
