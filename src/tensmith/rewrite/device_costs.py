"""What a node costs on a device, in seconds. A launch costs as much there as a few million multiply-adds."""

import math
from collections.abc import Mapping
from dataclasses import replace

from tensmith.backends.cpu.methods.layer import Layer
from tensmith.backends.triton import costs
from tensmith.backends.triton.abi import Target
from tensmith.backends.triton.methods.choice import ATTENTION_METHODS, PRODUCT_METHODS, choose
from tensmith.backends.triton.methods.method import Extents, Method
from tensmith.backends.triton.plan import product_extents
from tensmith.graph import sizes
from tensmith.graph.nodes import Node, Value
from tensmith.rewrite.constants import is_constant
from tensmith.rewrite.costs import OTHER_FLOPS, KernelCosts

_LAUNCH = costs.LAUNCH + costs.START
_USUAL_CORES = 108


class DeviceCosts(KernelCosts):
    """A product or an attention costs what its method does, less the launch, which is counted apart."""

    def __init__(self, typical: Mapping[str, int], target: Target) -> None:
        super().__init__(typical)
        if target.hardware.wide_tiles:  # The interpreter runs the graph that a card would.
            target = replace(target, hardware=replace(target.hardware, cores=_USUAL_CORES, wide_tiles=False))
        self._target, self._layers = target, dict[tuple[tuple[Method, ...], Extents], float]()
        self._all_cycles = costs.CYCLES_A_SECOND * target.hardware.cores  # In a second, of all cores.

    def _by_method(self, methods: tuple[Method, ...], layer: Extents) -> float:
        if (key := (methods, layer.at(self.number))) not in self._layers:
            self._layers[key] = max(choose(*key, self._target).cost - _LAUNCH, 0) / costs.CYCLES_A_SECOND
        return self._layers[key]

    def _product(self, layer: Layer) -> float:
        return self._by_method(PRODUCT_METHODS, product_extents(layer, self._target))

    def arithmetic(self, node: Node) -> float:
        if node.op == "FusedAttention":
            (*stack, queries, width), keys = node.outputs[0].shape, node.operands[1].shape[-2]
            layer = Extents(sizes.product(stack), queries, keys, width, self._target.factor_type)
            return self._by_method(ATTENTION_METHODS, layer)
        is_product = node.op in ("MatMul", "Conv", "ConvTranspose")
        return super().arithmetic(node) * (1 if is_product else OTHER_FLOPS / (costs.OPERATIONS * self._all_cycles))

    def traffic(self, value: Value, limit: float = math.inf) -> float:
        rate = costs.MEMORY_BYTES if is_constant(value) else costs.CACHE_BYTES
        return min(self.count(value), limit) * value.dtype.itemsize / (rate * self._all_cycles)

    def _launch(self, storing: float) -> float:
        return _LAUNCH / costs.CYCLES_A_SECOND
