"""A weight is held once however often it is read, and the search makes no copies of weights on its way."""

import tracemalloc

import pytest

from tensmith.graph.nodes import Graph, Node
from tensmith.rewrite.checker import agree, evaluate
from tensmith.rewrite.examples import instantiate
from tensmith.rewrite.rule import RULES
from tensmith.rewrite.search import superoptimize
from tensmith.rewrite.settings import Settings


def held(*graphs):
    """The bytes of the large constants, counted once for each block of memory."""
    arrays = [v.array for graph in graphs for node in graph.nodes for v in node.operands if v.array is not None]
    owners = (array if array.base is None else array.base for array in arrays if array.size > 1000)
    return sum({id(owner): owner.nbytes for owner in owners}.values())


def repeated(layer, weights, count=12):
    return f"(lambda k: tuple({layer} for _ in range({count})))({weights})"


SHARING = {
    "a scale after": repeated("x(n, 96) @ k * w(96)", "w(96, 96)"),
    "a scale before": repeated("(x(n, 96) * w(96)) @ k", "w(96, 96)"),
    "a norm before": repeated("LayerNormalization(x(n, 96), w(96), w(96)) @ k", "w(96, 96)"),
    "a transpose for each use": repeated("x(n, 96) @ k.transpose(1, 0) * w(96)", "w(96, 96)"),
    "siblings": repeated("Relu((y := x(n, 96)) @ k[0]) * Tanh(y @ k[1])", "(w(96, 96), w(96, 96))"),
    "two in a row": repeated("x(n, 96) @ k[0] @ k[1]", "(w(96, 96), w(96, 96))"),
    "a skip": repeated("(y := x(n, 96)) @ k + y * w(96)", "w(96, 96)"),
    "a convolution": repeated("conv(x(1, 32, 3, 3), k) * w(32, 1, 1)", "w(32, 32, 3, 3)"),
    "a small weight in a long loop": repeated("x(n, 40) @ k * w(40)", "w(40, 40)", 100),
    "a tied embedding": "Gather(k := w(900, 96), ids(900, n)) @ k.transpose(1, 0) * 0.1",
    "a table that is also one-hot's": "OneHot(ids(9, n), floats([0, 1]), depth=900) @ (k := w(900, 96)), x(n, 900) @ k",
}


@pytest.mark.parametrize("target", ["kernels", "onnx"])
@pytest.mark.parametrize("name", SHARING)
def test_a_shared_weight_is_held_once(name, target):
    instance = instantiate(SHARING[name], 0)
    outcome = superoptimize(instance.graph, Settings(favoured=tuple(RULES)), target=target, typical={"n": 200})
    assert held(outcome.graph) == held(instance.graph)
    assert agree(evaluate(outcome.graph, instance), evaluate(instance.graph, instance))


def test_the_report_says_why_and_other_weights_are_still_changed():
    example = "x(n, 300) @ (k := w(300, 300)) * w(300), x(n, 300) @ k, x(n, 300) @ w(300, 300) * w(300)"
    outcome = superoptimize(instantiate(example, 0).graph, Settings(), target="kernels", typical={})
    assert "bloat" in str(outcome.declined["scale_into_weights"])
    assert outcome.fired == {"scale_into_weights": 1}


def test_a_weight_that_two_branches_read_is_held_once():
    both = instantiate(repeated("x(n, 300) @ k * w(300)", "w(300, 300)", 2), 0).graph
    branches = {f"branch{n}": Graph((both.inputs[n],), (both.outputs[n],)) for n in range(2)}
    choice = Node("If", [], branches, [both.outputs[0].type])
    (node,) = superoptimize(Graph((), choice.outputs), Settings(), target="kernels", typical={}).graph.nodes
    assert held(*node.attrs.values()) == held(both)


@pytest.mark.parametrize(
    "example",
    [
        "deconv(x(1, 256, 1, 1), w(256, 256, 4, 4), stride=2, output_padding=(0, 0))",
        "OneHot(ids(9, n), floats([0, 1]), depth=1024) @ w(1024, 1024)",
        "(x(n, 1024) + gain(1024)) @ w(1024, 1024)",
        "Relu((y := x(n, 1024)) @ w(1024, 1024)), y @ w(1024, 8)",
    ],
)
def test_weights_are_not_copied_to_be_looked_at(example):
    class Flat:
        """No move gains, so whatever is allocated is only on the way."""

        def __call__(self, node, users):
            return 0

    graph = instantiate(example, 0).graph
    tracemalloc.start()
    outcome = superoptimize(graph, Settings(), target="kernels", typical={}, price=Flat())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not outcome.fired and peak < held(graph) / 16
