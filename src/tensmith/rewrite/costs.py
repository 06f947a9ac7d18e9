"""What a node costs, in seconds, given its neighbours. One model for our kernels, one for an ordinary runtime.

A product costs what the method that the back end would choose for it costs. The other rates are those of two AVX2
cores. Only their ratios matter, and those vary little between processors.
"""

import math
from collections.abc import Collection, Mapping

from tensmith.backends.cpu.isa import INSTRUCTION_SETS, InstructionSet
from tensmith.backends.cpu.methods.choice import choose
from tensmith.backends.cpu.methods.layer import NO_WINDOW, Layer
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32
from tensmith.graph.nodes import Node, Value
from tensmith.graph.sizes import Size
from tensmith.ops.build import flops_of
from tensmith.ops.registry import OPERATORS, Kind, kind_of
from tensmith.rewrite.constants import is_constant
from tensmith.rewrite.rule import Target
from tensmith.rewrite.settings import TYPICAL_LENGTH

PRODUCT_FLOPS = 200e9
OTHER_FLOPS = 40e9  # Outside a register tile, every operation waits for its loads.
WEIGHT_BYTES = 25e9  # From memory.
ACTIVATION_BYTES = 50e9  # Mostly from cache.
TILE_STEPS = 8  # Starting and storing a register tile takes as long as this many steps of its sum.

# Operations for each element, where that is not about one.
_WORK = {"Cast": 0.5, "Div": 2, "Sqrt": 2, "Resize": 2, "Softmax": 12, "LogSoftmax": 12}
_WORK |= dict.fromkeys(["Exp", "Log", "Erf", "Tanh", "Sigmoid", "Gelu", "Softplus", "Pow", "Sin", "Cos"], 8)
_WORK |= dict.fromkeys(["LayerNormalization", "RMSNormalization", "GroupNormalization", "InstanceNormalization"], 5)

Users = Mapping[Value, Collection[Node]]


def _ends_kernel(value: Value, users: Users, depth: int = 3) -> bool:
    """Whether a product or a reduction makes the value, itself or in its epilogue, for just one reader."""
    if value.node is None or len(users[value]) > 1:
        return False
    if kind_of(value.node) is Kind.ELEMENTWISE:
        return depth > 0 and any(_ends_kernel(v, users, depth - 1) for v in value.node.operands)
    return kind_of(value.node) in (Kind.REDUCTION, Kind.COMPOSITE, Kind.UPDATE) and value.op != "Resize"


def _moves_one_axis(perm: tuple[int, ...]) -> bool:
    others = ([axis for axis in perm if axis != moved] for moved in perm)
    return any(rest == sorted(rest) for rest in others)


class Costs:
    """A price depends only on nearby nodes, so the search reprices just what a move touches."""

    def __init__(
        self,
        typical: Mapping[str, int],
        isa: InstructionSet = INSTRUCTION_SETS["avx2"],
        ruled_out: Mapping[str, str] | None = None,
    ) -> None:
        """`ruled_out` names methods that will not be used, as `choose` takes them."""
        self._typical, self._isa, self._ruled_out = typical, isa, ruled_out
        self._products: dict[Layer, float] = {}
        self._numbers: dict[Size, int] = {}

    def __call__(self, node: Node, users: Users) -> float:
        if node.op not in OPERATORS or is_constant(node.outputs[0]):
            return 0
        return self.price(node, users)

    def price(self, node: Node, users: Users) -> float:
        raise NotImplementedError

    def number(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self._numbers:
            self._numbers[size] = max(sizes.evaluate(size, self._symbol), 1)
        return self._numbers[size]

    def _symbol(self, name: str) -> int:
        return self._typical.get(name, 1 if name.endswith("[0]") else TYPICAL_LENGTH)

    def count(self, value: Value) -> int:
        return math.prod(map(self.number, value.shape))

    def traffic(self, value: Value, limit: float = math.inf) -> float:
        """The time to read or write a value once, or `limit` elements of it."""
        rate = WEIGHT_BYTES if is_constant(value) else ACTIVATION_BYTES
        return min(self.count(value), limit) * value.dtype.itemsize / rate

    def reading(self, node: Node, value: Value) -> float:
        if node.op == "Conv" and value is node.operands[0]:  # A stride may skip positions.
            y, weights = node.outputs[0], node.operands[1]
            read = (y.shape[0], value.shape[1], *y.shape[2:], *weights.shape[2:])
            return self.traffic(value, math.prod(map(self.number, read)))
        picks = "Gather" in node.op or node.op == "Slice"
        return self.traffic(value, self.count(node.outputs[0]) if picks else math.inf)

    def arithmetic(self, node: Node) -> float:
        y, (x, *rest) = node.outputs[0], node.operands or node.outputs
        if node.op in ("MatMul", "Conv"):
            return self._product(Layer.of(node, rest[0].shape, y.shape, self.packs(node)))
        if node.op == "ConvTranspose":
            groups, patch = node.attrs["group"], sizes.product(rest[0].shape[1:])
            pixels = sizes.product((x.shape[0], *x.shape[2:]))
            return self._product(Layer(pixels, (), groups, x.shape[1] // groups, patch, NO_WINDOW, FLOAT32, False))
        if node.op == "FusedAttention":
            scores = self.scores(node)
            products = 2 * scores * self.number(x.shape[-1] + y.shape[-1])
            return products / PRODUCT_FLOPS + scores * _WORK["Softmax"] / OTHER_FLOPS
        if OPERATORS[node.op].flops:
            return self.number(flops_of(node)) / OTHER_FLOPS
        counted = x if kind_of(node) is Kind.REDUCTION else y
        return self.count(counted) * _WORK.get(node.op, 1) / OTHER_FLOPS

    def scores(self, attention: Node) -> int:
        return math.prod(map(self.number, (*attention.outputs[0].shape[:-1], attention.operands[1].shape[-2])))

    def patch_elements(self, transposed: Node) -> int:
        """Each input pixel of a ConvTranspose makes a patch of taps for every filter."""
        x, weights = transposed.operands
        each = (x.shape[0], *x.shape[2:], transposed.outputs[0].shape[1], *weights.shape[2:])
        return math.prod(map(self.number, each))

    def packs(self, node: Node) -> bool:
        """Whether it is a product on packed weights, whose cost includes fetching them."""
        return False

    def _product(self, layer: Layer) -> float:
        if layer not in self._products:
            cost = choose(layer, self._isa, self.number, self._ruled_out).cost
            if not (usual := layer.at(self.number)).is_depthwise(self._isa):
                cost += self.number(
                    TILE_STEPS * usual.groups * usual.rows * sizes.round_up(usual.columns, self._isa.lanes)
                )
            self._products[layer] = 2 * cost / PRODUCT_FLOPS
        return self._products[layer]


class KernelCosts(Costs):
    """Views are free, and elementwise work runs in the kernel that makes its operand."""

    # To start a kernel that one thread finishes at once, and one that the threads share and wait for.
    SMALL_LAUNCH, LAUNCH = 1e-7, 1e-6

    def price(self, node: Node, users: Users) -> float:
        y = node.outputs[0]
        if kind_of(node) is Kind.MOVEMENT:
            return self._copy(y) if self._is_copied(node, users) else 0
        if node.op == "Concat":  # A part that a kernel makes is written in place.
            return sum(self._copy(v) for v in node.operands if kind_of(v.node) is None)
        time = self.arithmetic(node)
        if node.op == "ConvTranspose":
            time += self._copy(y)
        if node.op in ("Conv", "ConvTranspose") and kind_of(node.operands[0].node) is None:
            time += self._copy(node.operands[0])  # What comes from Python must first be made channels last.
        read = node.operands[:1] if self.packs(node) else node.operands
        inputs = [v for v in dict.fromkeys(read) if not self._fuses(v, node, users)]
        time += sum(self.reading(node, v) for v in inputs)
        fused = [user for user in users[y] if self._fuses(y, user, users)]
        if len(fused) < len(users[y]):
            work = self.traffic(y) * (1 + len(fused))
            return time + work + self._launch(work)
        return time

    def _copy(self, value: Value) -> float:
        return 2 * self.traffic(value) + self._launch(self.traffic(value))

    def _launch(self, storing: float) -> float:
        return min(self.SMALL_LAUNCH + storing, self.LAUNCH)

    def _fuses(self, value: Value, reader: Node, users: Users) -> bool:
        if kind_of(reader) is not Kind.ELEMENTWISE or value.shape != reader.outputs[0].shape:
            return False
        if kind_of(value.node) in (None, Kind.MOVEMENT) or value.op == "Concat":
            return False
        # Of several kernels, only one can take the reader as its epilogue.
        rivals = [v for v in reader.operands if v.shape == value.shape and _ends_kernel(v, users)]
        return value not in rivals[1:] or value is rivals[0]

    def _is_copied(self, view: Node, users: Users) -> bool:
        readers = users[view.outputs[0]]
        if any(kind_of(reader) is None for reader in readers):  # Python gets an array of its own.
            return True
        if any(reader.op == "Concat" for reader in readers):  # A loop writes through a Reshape; a product cannot.
            return view.op != "Reshape" or kind_of(view.operands[0].node) not in (Kind.ELEMENTWISE, Kind.MAPPED)
        if view.op == "Reshape":  # Axes that a transposition has parted cannot be joined in place.
            source = view.operands[0]
            joins = sum(n != 1 for n in view.outputs[0].shape) < sum(n != 1 for n in source.shape)
            return joins and source.op in ("Transpose", "Expand")
        moves_last = view.op == "Transpose" and view.attrs["perm"][-1] != len(view.attrs["perm"]) - 1
        return moves_last and any(reader.op in ("MatMul", "FusedAttention") for reader in readers)

    def packs(self, node: Node) -> bool:
        return node.op in ("MatMul", "Conv") and is_constant(node.operands[1])


class RuntimeCosts(Costs):
    """Every node but a Reshape reads and writes memory, except what ONNX Runtime fuses into a convolution."""

    LAUNCH = 2e-6
    COPY = 3  # Transpose, Slice, Concat and Resize run on one thread, well below the speed of the cache.
    SCATTERED_RUN = 8e-9  # A Transpose that moves several axes copies one contiguous run at a time.
    OVERLAPPING_TAP = 1.2e-9  # A ConvTranspose stores every patch, and then adds them up.

    def price(self, node: Node, users: Users) -> float:
        y = node.outputs[0]
        if node.op == "Reshape":
            return self.LAUNCH / 2
        if node.op in ("Add", "Relu", "Clip") and any(v.op == "Conv" for v in node.operands):
            return self.traffic(y) / 2
        time = sum(self.reading(node, v) for v in node.operands) + self.traffic(y)
        if kind_of(node) in (Kind.MOVEMENT, Kind.MAPPED):
            time *= self.COPY
        if node.op == "Transpose" and not _moves_one_axis(node.attrs["perm"]):
            run = self.number(y.shape[-1]) if node.attrs["perm"][-1] == y.rank - 1 else 1
            time += self.count(y) / max(run, 1) * self.SCATTERED_RUN
        if node.op == "ConvTranspose" and node.operands[1].shape[2:] != node.attrs["strides"]:
            time += self.patch_elements(node) * self.OVERLAPPING_TAP
        if node.op == "FusedAttention":  # Written out, it stores its scores and its weights.
            time += 4 * self.LAUNCH + 4 * self.scores(node) * y.dtype.itemsize / ACTIVATION_BYTES
        return self.LAUNCH + time + self.arithmetic(node)


COSTS: dict[Target, type[Costs]] = {"kernels": KernelCosts, "onnx": RuntimeCosts}
