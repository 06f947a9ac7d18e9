import sys

import numpy as np
import pytest

import tensmith
from tensmith.frontend.read import limits, validation
from tests.support import assert_same, parse, random


def nested(depth):
    body = "y0 = Neg(x)"
    for n in range(depth):
        branches = (
            f"then_branch = t () => (float[2] y{n}) {{ {body} }}, else_branch = e () => (z{n}) {{ z{n} = Abs(x) }}"
        )
        body = f"y{n + 1} = If(c) <{branches}>"
    return parse(f"g (float[2] x, bool c) => (float[2] y{depth}) {{ {body} }}")


def test_subgraphs_nest_up_to_the_limit():
    assert_same(tensmith.compile(nested(limits.NESTING_LIMIT))(random(2), True), -random(2))
    with pytest.raises(tensmith.UnsupportedError, match="nested more than 16 deep"):
        tensmith.compile(nested(limits.NESTING_LIMIT + 1))


def test_too_many_nodes_are_refused(monkeypatch):
    monkeypatch.setattr(validation, "NODE_LIMIT", 1)
    with pytest.raises(tensmith.UnsupportedError, match="has 2 nodes"):
        tensmith.compile(parse("g (float[2] x) => (float[2] y) { a = Neg(x) y = Abs(a) }"))


@pytest.mark.parametrize(("shape", "cause"), [([2**20, 2**20], "limit of 1 TiB"), ([1] * 33, "33 axes")])
def test_an_enormous_tensor_is_refused(shape, cause):
    with pytest.raises(tensmith.UnsupportedError, match=f"Expand.*{cause}"):
        tensmith.compile(parse("g (float[1] x) => (float[] y) { y = Expand(x, shape) }", shape=shape))


def test_an_enormous_tensor_at_run_time_is_refused():
    model = tensmith.compile(parse("g (float[1] x, int64[2] shape) => (float[a, b] y) { y = Expand(x, shape) }"))
    for side in 2**24, 2**40, 2**62:
        with pytest.raises(tensmith.InputError, match=r"memory|too large"):
            model(random(1), [side, side])


def test_constants_cannot_double_for_ever(monkeypatch):
    monkeypatch.setattr(limits, "FOLDED_BYTES_LIMIT", 2**20)
    steps = " ".join(f"n{n} = Neg(c{n}) c{n + 1} = Concat<axis=0>(c{n}, n{n})" for n in range(35))
    with pytest.raises(tensmith.UnsupportedError, match="constants that the model computes"):
        tensmith.compile(parse(f"g (float[1] x) => (float[k] y) {{ {steps} y = Add(x, c35) }}", c0=np.float32([1])))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit the child's memory")
def test_mutated_models_give_a_result_or_a_clear_error():
    from benchmarks.mutations import models, running

    assert {running.outcome(model) for model in models.originals()} == {("result", "")}
    outcomes = list(running.outcomes(list(range(150))))
    assert {kind for _, kind, _ in outcomes} == set(running.FINE), [o for o in outcomes if o[1] not in running.FINE]
