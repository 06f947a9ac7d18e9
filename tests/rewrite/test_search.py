"""The fixed point, the search, and what they report."""

import cProfile
import os
import pstats
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT64, INT64
from tensmith.graph.nodes import Definition, Graph, Node, Type, Value, constant
from tensmith.ops.build import apply, narrow, reshape, standing_for
from tensmith.progress import silently
from tensmith.rewrite import constants
from tensmith.rewrite.checker import agree, evaluate
from tensmith.rewrite.costs import KernelCosts
from tensmith.rewrite.examples import instantiate
from tensmith.rewrite.rewriter import MERGE
from tensmith.rewrite.rule import RULES
from tensmith.rewrite.search import NOT_FASTER, superoptimize
from tensmith.rewrite.settings import Settings

EXAMPLES = list(dict.fromkeys(text for rule in RULES.values() for text in (*rule.examples, *rule.near_misses)))
LORA = "(y := x(n, 256)) @ w(256, 256) + (y @ w(256, 16)) @ w(16, 256)"
SIBLINGS = "FusedAttention((y := x(n, 96)) @ w(96, 96), y @ w(96, 96), y @ w(96, 96), scale=0.1)"


def optimized(example, target="kernels", progress=silently, price=None, **options):
    instance = instantiate(example, 0)
    outcome = superoptimize(
        instance.graph, Settings(**options), target=target, typical={"n": 200}, progress=progress, price=price
    )
    assert agree(evaluate(outcome.graph, instance), evaluate(instance.graph, instance)), example
    assert [v.type for v in outcome.graph.outputs] == [v.type for v in instance.graph.outputs]
    return outcome


def operators(graph):
    return Counter(node.op for node in graph.nodes)


@pytest.mark.parametrize("target", ["kernels", "onnx"])
def test_any_chain_of_moves_keeps_the_outputs(target):
    for example in EXAMPLES:
        optimized(example, target, favoured=RULES, budget=12)


def test_the_fixed_point_is_one():
    for example in EXAMPLES:
        once = superoptimize(instantiate(example, 1).graph, Settings(budget=0), target="kernels", typical={})
        assert superoptimize(once.graph, Settings(budget=0), target="kernels", typical={}).fired == {}, example


def test_search_goes_uphill_where_greed_stops():
    greedy, searched = optimized(LORA, uphill=False), optimized(LORA)
    assert operators(greedy.graph)["MatMul"] > 1 and operators(searched.graph) == {"MatMul": 1}
    assert searched.cost_after < greedy.cost_after <= greedy.cost_before


@pytest.mark.parametrize(
    ("rows", "inner", "first_shape"),
    [(2, 64, (2, 64)), (64, 2, (64, 2))],
)
def test_products_are_associated_by_their_sizes(rows, inner, first_shape):
    outcome = optimized(f"x({rows}, 64) @ (Tanh(x(64, 64)) @ x(64, {inner}))")
    assert next(node for node in outcome.graph.nodes if node.op == "MatMul").outputs[0].shape == first_shape


def test_the_targets_price_differently():
    assert "merge_siblings" in optimized(SIBLINGS).fired
    assert optimized(SIBLINGS, "onnx").declined["merge_siblings"] == {NOT_FASTER: 3}


def test_other_costs_can_be_given():
    class Launches(KernelCosts):
        def price(self, node, users):
            return 1.0

    assert optimized(LORA, price=Launches({})).cost_before == 4


@pytest.mark.parametrize("budget", [0, 1, 2])
def test_the_budget_bounds_the_candidates_and_each_is_reported(budget):
    seen = []
    assert optimized(LORA, budget=budget, progress=lambda stage, *step: seen.append(step)).candidates == budget
    assert seen == [(done + 1, budget) for done in range(budget)]


def test_disabled_rules_do_not_fire():
    example = "Relu(y := x(a)) + Relu(y) * 1"
    assert optimized(example).fired == {MERGE: 1, "drop_neutral_operand": 1}
    assert optimized(example, disabled=[MERGE, "drop_neutral_operand"]).fired == {}


def test_a_refusal_says_why():
    outcome = optimized("Cast(Cast(x(a), to=i64), to=f64)")
    assert outcome.declined == {"merge_casts": {"the first cast changes values": 1}}


def test_common_subexpressions_merge_in_either_order_but_not_across_attributes():
    assert operators(optimized("Exp((y := x(a)) * (z := x(a)) + 2), Exp(2 + z * y)").graph).total() == 3
    assert operators(optimized("Gelu(y := x(a)), Gelu(y, approximate='tanh'), y / 0.0, y / -0.0").graph).total() == 4


def test_nodes_that_python_runs_are_never_merged():
    x = Value(Type(FLOAT64, (3,)))
    noise = [Node("Fallback", [x], {"op": "RandomNormalLike"}, [x.type]).outputs[0] for _ in range(2)]
    outcome = superoptimize(Graph((x,), (apply("Sub", *noise),)), Settings(), target="kernels", typical={})
    assert operators(outcome.graph)["Fallback"] == 2


def test_subgraphs_are_rewritten_and_the_original_is_untouched():
    body = instantiate(LORA, 0).graph
    before = [(node, node.inputs) for node in body.nodes]
    loop = Node("Loop", [], {"body": body}, [Type(FLOAT64, (1,))])
    outcome = superoptimize(Graph((), loop.outputs), Settings(), target="kernels", typical={"n": 200})
    assert operators(outcome.graph.nodes[0].attrs["body"]) == {"MatMul": 1}
    assert loop.attrs["body"] is body and all(node.inputs == inputs for node, inputs in before)


def test_a_value_that_defines_a_symbol_is_followed():
    x, given = Value(Type(FLOAT64, (9,))), Value(Type(INT64, (1,)))
    count = sizes.clamp(sizes.symbol("count", signed=True), 0, 9)
    graph = Graph((x, given), (narrow(apply("Exp", x), 0, 0, count),))
    graph = replace(graph, definitions=(Definition(apply("Add", given, 0), ("count",), from_elements=True),))
    outcome = superoptimize(graph, Settings(), target="kernels", typical={"count": 1})
    assert outcome.graph.definitions == (Definition(given, ("count",), from_elements=True),)


def test_new_nodes_stand_for_those_they_replace():
    instance = instantiate("x(n, 64) @ w(64, 64)", 0)
    x, weights = instance.graph.nodes[0].operands
    for name, op, operand in (("dense", "MatMul", weights), ("scale", "Mul", 3), ("gate", "Relu", None)):
        with standing_for([name]):
            x = apply(op, x, operand)
    graph = Graph(instance.graph.inputs, (narrow(x, 0, 0, 1),))
    nodes = superoptimize(graph, Settings(), target="kernels", typical={"n": 99}).graph.nodes
    assert {node.op: node.origins for node in nodes} == {"Slice": (), "MatMul": ("dense", "scale"), "Relu": ("gate",)}


def test_weights_of_rejected_candidates_are_never_computed(monkeypatch):
    monkeypatch.setattr(constants, "computed", lambda *_: pytest.fail("a weight was computed"))
    outcome = optimized("(y := x(n, 96)) @ w(96, 96), y @ w(96, 96)", "onnx")
    assert outcome.candidates == 1 and not outcome.fired


def test_repeated_layers_cost_no_more_candidates_where_the_first_gained_nothing():
    def candidates(layers):
        y = "x(n, 96)"
        for _ in range(layers):
            y = f"((y := {y}) @ w(96, 96) * Tanh(y @ w(96, 96)))"
        return superoptimize(instantiate(y, 0).graph, Settings(), target="onnx", typical={"n": 200}).candidates

    assert 0 < candidates(30) == candidates(5)


def test_a_long_graph_needs_no_deep_recursion():
    y = x = Value(Type(FLOAT64, (50, 8)))
    for _ in range(1100):
        y = apply("Tanh", apply("Mul", y, 1))
    outcome = superoptimize(Graph((x,), (narrow(y, 0, 0, 1),)), Settings(), target="kernels", typical={})
    assert outcome.fired == {"drop_neutral_operand": 1100, "slice_first": 1100}
    assert outcome.graph.nodes[0].op == "Slice"


def unrolled(steps):
    """A recurrent cell that reads slices of one product, and whose every step leaves a move beside one Concat."""
    x, state = Value(Type(FLOAT64, (2, steps, 8))), Value(Type(FLOAT64, (2, 8)))
    weights, inputs, outputs = constant(np.eye(8)), (x, state), []
    projected = apply("MatMul", x, weights)
    for step in range(steps):
        given = apply("Gather", projected, constant(step), axis=1)
        state = apply("Tanh", apply("Add", given, apply("MatMul", state, weights)))
        outputs.append(apply("Relu", reshape(apply("MatMul", state, constant(np.eye(8) * (step + 2))), 2, 1, 8)))
    return Graph(inputs, (apply("Concat", *outputs, axis=1),))


def test_the_work_grows_in_step_with_an_unrolled_loop():
    def calls(steps):
        profile = cProfile.Profile()
        outcome = profile.runcall(superoptimize, unrolled(steps), Settings(), target="kernels", typical={})
        assert outcome.fired["gather_as_slice"] == steps and outcome.candidates >= steps
        return pstats.Stats(profile).total_calls

    assert calls(280) < 2.05 * calls(140)


def test_the_result_is_the_same_in_every_process():
    script = f"""
from tensmith.rewrite.examples import instantiate
from tensmith.rewrite.search import Settings, superoptimize
outcome = superoptimize(instantiate("{LORA}, {SIBLINGS}", 0).graph, Settings(), target="kernels", typical={{"n": 200}})
print(outcome.candidates, outcome.fired, [(node.op, node.attrs) for node in outcome.graph.nodes])
"""
    environments = ({**os.environ, "PYTHONHASHSEED": seed} for seed in "12")
    first, second = (subprocess.check_output([sys.executable, "-c", script], env=env) for env in environments)
    assert first == second and b"merge_siblings" in first


def test_large_weights_are_computed_when_the_graph_is_finished():
    outcome = optimized("(conv(x(1, 40, 3, 4), w(40, 40, 3, 3)) - w(40, 1, 1)) * w(40, 1, 1) + w(40, 1, 1)")
    assert [node.op for node in outcome.graph.nodes] == ["Conv", "Add"]
    assert all(isinstance(node.inputs[1].array, np.ndarray) for node in outcome.graph.nodes)
