"""Settles how each layer runs and which weights it needs, as plain data, before any code is made."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

from tensmith.backends.choice import Choice
from tensmith.backends.cpu.abi import Target
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.methods.choice import METHODS, choose, conditions
from tensmith.backends.cpu.methods.layer import Layer
from tensmith.backends.cpu.methods.method import Method
from tensmith.backends.cpu.microkernels import Microkernel
from tensmith.backends.cpu.product import joins_taps
from tensmith.backends.cpu.tied import Tables
from tensmith.graph.sizes import Size
from tensmith.schedule.lowering import PRODUCTS
from tensmith.schedule.storage import Buffer
from tensmith.schedule.weights import Constant
from tensmith.schedule.work import Kernel, Schedule, Tuned

# Fast methods store more than the weights themselves. A model gets this much more, where each byte gains the most.
MOST_GROWTH = 192 << 20
# Padding, and a term for each column, do not count.
SLIGHT_GROWTH = 1.05


@dataclass(frozen=True)
class Variant:
    """A kernel of a layer. It runs for the shapes at which `condition` holds."""

    method: Method
    weights: tuple[Buffer, ...]
    condition: Size


@dataclass(frozen=True)
class LayerPlan:
    layer: Layer
    choice: Choice[Method]
    microkernel: Microkernel
    variants: tuple[Variant, ...]

    @property
    def bytes(self) -> int:
        return sum(cast(int, weight.bytes) for variant in self.variants for weight in variant.weights[:1])

    def for_layer(self, layer: Layer, isa: InstructionSet) -> LayerPlan:
        """The same methods."""
        variants = tuple(replace(each, weights=each.method.weights(layer, isa)) for each in self.variants)
        return LayerPlan(layer, self.choice, layer.microkernel(isa), variants)


@dataclass(frozen=True, kw_only=True)
class Planned(Tuned):
    plan: LayerPlan


def _layers(schedule: Schedule, isa: InstructionSet) -> dict[int, Layer]:
    """By the `id` of their work."""
    seen: dict[Constant | None, Constant | None] = {}

    def layer_in(kernel: Kernel) -> tuple[int, Layer] | None:
        if not isinstance(work := kernel.work, Tuned) or work.node.op not in PRODUCTS:
            return None
        right, weights = work.operands[1], work.node.operands[1]
        assert right
        layer = Layer.of(work.node, right.shape, work.out.shape, weights.array is not None).with_weights(weights, isa)
        # Equal weights become one object, so that what is found out about them is found once.
        known = seen.setdefault(layer.weights, layer.weights)
        return id(work), replace(layer, weights=known, joins_taps=joins_taps(work, layer))

    return dict(filter(None, schedule.each_kernel(layer_in)))


def _plan(layer: Layer, target: Target, ruled_out: Mapping[str, str]) -> LayerPlan:
    choice = choose(layer, target.isa, target.typical, ruled_out)
    kept = conditions(choice, layer, target.isa)
    variants = tuple(Variant(method, method.weights(layer, target.isa), condition) for method, condition in kept)
    return LayerPlan(layer, choice, layer.microkernel(target.isa), variants)


def _without_growth(plan: LayerPlan, target: Target) -> LayerPlan:
    """The quickest plan whose weights are no larger than the plain method's, or hardly."""
    reason = f"faster methods have already enlarged the model's weights by {MOST_GROWTH >> 20} MiB"
    ruled_out, most = dict(target.ruled_out), _plain_bytes(plan.layer, target) * SLIGHT_GROWTH
    while plan.bytes > most:
        ruled_out |= {variant.method.name: reason for variant in plan.variants}
        plan = _plan(plan.layer, target, ruled_out)
    return plan


def _plain_bytes(layer: Layer, target: Target) -> int:
    return _plan(layer, target, {method.name: "it is not plain" for method in METHODS}).bytes


def _within_allowance(plans: dict[Layer, LayerPlan], uses: list[Layer], target: Target) -> dict[Layer, LayerPlan]:
    """Decides weight by weight, since the layers that share one share its packed forms too."""
    if sum(max(plan.bytes - _plain_bytes(layer, target), 0) for layer, plan in plans.items()) <= MOST_GROWTH:
        return plans
    lean = {layer: _without_growth(plan, target) for layer, plan in plans.items()}
    growth: dict[Constant | None, int] = {}
    gains: dict[Constant | None, int] = {}
    for layer in uses:
        growth[layer.weights] = max(growth.get(layer.weights, 0), plans[layer].bytes - lean[layer].bytes)
        gains[layer.weights] = gains.get(layer.weights, 0) + lean[layer].choice.cost - plans[layer].choice.cost
    left, refused = MOST_GROWTH, set()
    for weights in sorted(growth, key=lambda each: -gains[each] / max(growth[each], 1)):
        if growth[weights] > left:
            refused.add(weights)
        else:
            left -= growth[weights]
    return {layer: lean[layer] if layer.weights in refused else plan for layer, plan in plans.items()}


def planned(schedule: Schedule, target: Target) -> Schedule:
    """The schedule with a plan in each product."""
    layers, tables = _layers(schedule, target.isa), Tables(schedule)
    plans, unreadable = {}, "a lookup reads the same weights, which are stored once"
    for layer in dict.fromkeys(layers.values()):
        if not tables.shares(layer):
            plans[layer] = _plan(layer, target, target.ruled_out)
        else:
            others = (
                m
                for m in METHODS
                if m.declines(layer.at(target.typical), target.isa) or not m.readers(layer, target.isa)
            )
            plans[layer] = _plan(layer, target, {m.name: unreadable for m in others} | dict(target.ruled_out))
            tables.serve(plans[layer].choice.method.readers(layer, target.isa))
    plans = _within_allowance(plans, list(layers.values()), target)

    def with_plan(kernel: Kernel) -> Kernel:
        work = tables.redirected(kernel.work)
        if layer := layers.get(id(kernel.work)):
            work = Planned(**vars(work), plan=plans[layer])
        return replace(kernel, work=work)

    return schedule.with_steps(lambda steps: (with_plan(s) if isinstance(s, Kernel) else s for s in steps))
