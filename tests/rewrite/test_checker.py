"""Every rule passes the checker, and the checker catches rules that are wrong."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tensmith.ops.build import apply
from tensmith.rewrite import rules
from tensmith.rewrite.checker import check, check_rounding
from tensmith.rewrite.rounding import EXACT, rounds
from tensmith.rewrite.rule import RULES, Match
from tensmith.rewrite.rules import affine, slices


@pytest.mark.parametrize("name", RULES)
def test_rule_holds_on_its_examples_and_leaves_its_near_misses(name):
    rule = RULES[name]
    assert rule.identity and rule.examples
    assert list(check([rule], seeds=range(3))) == []


@pytest.mark.parametrize("name", RULES)
def test_rule_rounds_as_it_declares_on_hostile_inputs(name):
    assert list(check_rounding(RULES[name], seeds=[0])) == []


@pytest.mark.parametrize(
    "name", ["scale_into_weights", "merge_factors", "split_product_over_concat", "patches_as_product", "reduce_first"]
)
def test_a_rule_that_only_claims_to_be_exact_is_caught(name):
    faults = check_rounding(replace(RULES[name], rounding=EXACT), seeds=[0])
    assert any("it is not exact" in fault.problem for fault in faults)


@pytest.mark.parametrize(
    ("name", "example"),
    [
        ("distribute_product", "(x(9, 1, 8) - x(9, 8)) @ w(8, 8)"),
        ("reduce_first", "mean(x(9, 7, 8) - x(9, 7, 8), 1)"),
        ("shift_input_into_bias", "(x(9, 8) - 1e6) @ (w(8, 8) * 1e-5)"),
        ("scale_into_weights", "Round(x(9, 8)) * 7 @ w(8, 8) / 7"),
        ("reassociate_to_the_right", "x(9, 8) * 1e20 @ w(8, 8) @ w(8, 8)"),
    ],
)
def test_a_rule_without_its_conditions_is_caught_by_hostile_inputs(name, example):
    rule = replace(RULES[name], examples=(example,), near_misses=())
    assert list(check_rounding(rule, seeds=[0])) == []
    assert list(check_rounding(replace(rule, rounding=rounds()), seeds=[0]))


def test_every_rule_holds_on_the_examples_of_all_the_others():
    assert list(check(list(RULES.values()), seeds=[3])) == []


@pytest.mark.parametrize(("seed", "hidden"), [(0, 0.5), (1, 0.5), (2, 1)])
def test_every_rule_holds_where_more_sizes_are_symbolic(seed, hidden):
    assert list(check(list(RULES.values()), seeds=[seed], hidden=hidden)) == []


def test_queries_are_projected_where_the_width_of_the_keys_is_symbolic():
    assert list(check([RULES["project_queries_not_keys"]], seeds=range(30), hidden=0.25)) == []


def test_every_family_is_in_the_table():
    assert {rule.function.__module__.rpartition(".")[2] for rule in RULES.values()} == set(rules.FAMILIES)


def problems(rule):
    return {fault.problem for fault in check([rule], seeds=[0])}


def off_by_a_millionth(value):
    return apply("Mul", value, 1 + 1e-6) if value.dtype == np.float64 else value


@pytest.mark.parametrize("name", [name for name in RULES if name != "compare_positions"])
def test_a_rule_that_is_off_by_a_millionth_is_caught(name):
    rule = RULES[name]

    def wrong(m: Match, **bound):
        result = rule.function(m, **bound)
        if isinstance(result, dict):
            return {old: off_by_a_millionth(new) for old, new in result.items()}
        return off_by_a_millionth(result) if hasattr(result, "dtype") else result

    assert "it changes the result" in problems(replace(rule, function=wrong))


def test_a_missing_condition_is_caught_by_a_near_miss(monkeypatch):
    monkeypatch.setattr(affine, "varies_only_along", lambda part, whole, axis: part.array.size == whole.shape[axis])
    assert "it changes the result" in problems(RULES["scale_into_weights"])


def test_slicing_the_normalised_axis_is_caught(monkeypatch):
    monkeypatch.setattr(slices, "_MIXES", [1])
    rule = replace(RULES["slice_first"], examples=(), near_misses=("Softmax(x(a, 5))[:, :2]",))
    assert problems(rule) == {"it changes the result"}


def test_a_rule_that_never_applies_is_caught():
    assert problems(replace(RULES["merge_transposes"], function=lambda m, **_: None)) == {
        "it does not apply to its example"
    }


def test_a_rule_that_applies_to_its_near_miss_is_caught():
    rule = RULES["merge_transposes"]
    assert problems(replace(rule, examples=(), near_misses=rule.examples)) == {"it applies to a near miss"}


def test_the_manual_lists_every_rule_with_its_rounding_and_identity():
    page = (Path(__file__).parents[2] / "docs/rewriting.md").read_text("utf-8").replace("\\*", "*")
    listed = re.findall(r"^\| `(\w+)` \| .+? \| (.+?) \| (.+) \|$", page, re.MULTILINE)
    assert sorted(listed) == sorted((name, str(rule.rounding), rule.identity) for name, rule in RULES.items())
