"""Values, nodes and graphs. Nothing here changes after it is made, so graphs may share their parts."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tensmith.graph.dtypes import NATIVE, SMALL, Array, DType
from tensmith.graph.facts import Facts
from tensmith.graph.sizes import Shape, Size, Sym

# The operator of a node that has a hand-written kernel and no index map. Its attribute "op" names the kernel.
PROCEDURE = "Procedure"


@dataclass(frozen=True)
class Type:
    """`shape` is None if the rank is unknown; `dtype` is None for a sequence, map or optional."""

    dtype: DType | None
    shape: Shape | None


@dataclass(frozen=True, eq=False)
class Value:
    """The output of a node, a constant (`data`), or else an input of the graph.

    `data` holds Python objects where it is shape arithmetic with a symbolic size among its elements.
    """

    type: Type
    node: Node | None = field(default=None, repr=False)
    data: Array | None = field(default=None, repr=False)
    name: str = ""

    @property
    def is_native(self) -> bool:
        """Whether generated code can handle it."""
        return self.type.shape is not None and self.type.dtype in NATIVE

    @property
    def is_small(self) -> bool:
        """Whether it is a tensor of known rank, and of a type that generated code only casts."""
        return self.type.shape is not None and self.type.dtype in SMALL

    @property
    def dtype(self) -> DType:
        assert self.type.dtype is not None
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        assert self.type.shape is not None
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_symbolic(self) -> bool:
        return self.data is not None and self.data.dtype != self.type.dtype

    @property
    def array(self) -> Array | None:
        """The contents, if they are plain numbers known at compile time."""
        return None if self.is_symbolic else self.data

    @property
    def op(self) -> str | None:
        return self.node.op if self.node else None


def constant(data: Any, dtype: DType | None = None, name: str = "") -> Value:
    array = np.asarray(data, dtype)
    return Value(Type(array.dtype, array.shape), data=array, name=name)


def size_constant(elements: Sequence[Size], shape: tuple[int, ...], dtype: DType) -> Value:
    """An integer or bool tensor whose elements may be symbolic."""
    if not any(isinstance(e, Sym) for e in elements):
        return constant(np.array(elements, np.int64).astype(dtype).reshape(shape))
    data = np.empty(len(elements), object)
    data[:] = elements
    return Value(Type(dtype, shape), data=data.reshape(shape))


class Node:
    """One application of an operator. `origins` names the nodes of the source model that it stands for."""

    def __init__(
        self,
        op: str,
        inputs: Sequence[Value | None],
        attrs: Mapping[str, Any],
        types: Iterable[Type],
        origins: tuple[str, ...] = (),
    ) -> None:
        self.op, self.inputs, self.attrs, self.origins = op, tuple(inputs), attrs, origins
        self.outputs = tuple(Value(t, self) for t in types)

    @property
    def operands(self) -> tuple[Value, ...]:
        """The inputs that are present."""
        return tuple(filter(None, self.inputs))

    @property
    def bodies(self) -> dict[str, Graph]:
        """The attributes that are graphs."""
        return {name: a for name, a in self.attrs.items() if isinstance(a, Graph)}

    def copy(self, inputs: Sequence[Value | None], **changed: Any) -> Node:
        """On inputs of the same types, and with some attributes changed. Nothing is inferred or folded."""
        attrs = {**self.attrs, **changed} if changed else self.attrs
        return Node(self.op, inputs, attrs, [v.type for v in self.outputs], self.origins)

    def __repr__(self) -> str:
        return f"{self.op}{list(self.origins[:1])}"


@dataclass(frozen=True)
class Definition:
    """Binds symbols at run time, from the dimensions of a value or from its elements. None skips a place."""

    value: Value
    symbols: tuple[str | None, ...]
    from_elements: bool = False


@dataclass(frozen=True, eq=False)
class Graph:
    """A symbol is used only by what comes after its definition, in the order of `roots`."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    output_names: tuple[str, ...] = ()
    definitions: tuple[Definition, ...] = ()
    facts: Facts = field(default_factory=lambda: Facts(closed=True))

    @property
    def roots(self) -> tuple[Value, ...]:
        return (*(d.value for d in self.definitions), *self.outputs)

    def all_nodes(self) -> Iterator[Node]:
        """Also those of the graphs inside it."""
        for node in self.nodes:
            yield node
            for body in node.bodies.values():
                yield from body.all_nodes()

    def with_roots(self, roots: Sequence[Value]) -> Graph:
        definitions = tuple(replace(d, value=v) for d, v in zip(self.definitions, roots, strict=False))
        return replace(self, outputs=tuple(roots[len(definitions) :]), definitions=definitions)

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Those that the roots need, producers first."""
        return tuple(ancestors(self.roots))

    @cached_property
    def consumers(self) -> Mapping[Value, list[Node | None]]:
        """The nodes that read each value, once for each use. None stands for a use as a root."""
        found: dict[Value, list[Node | None]] = {v: [] for node in self.nodes for v in node.outputs}
        for node in self.nodes:
            for value in node.operands:
                found.setdefault(value, []).append(node)
        for value in self.roots:
            found.setdefault(value, []).append(None)
        return found


def origins_of(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))


def ancestors(values: Iterable[Value], stop: Container[Value] = ()) -> Iterator[Node]:
    """The nodes behind `values`, producers first, going no further back than `stop`."""
    seen = set()
    stack: list[tuple[Node | None, Iterator[Value]]] = [(None, iter(values))]
    while stack:
        owner, waiting = stack[-1]
        for value in waiting:
            if value.node and value.node not in seen and value not in stop:
                seen.add(value.node)
                stack.append((value.node, iter(value.node.operands)))
                break
        else:
            stack.pop()
            if owner:
                yield owner
