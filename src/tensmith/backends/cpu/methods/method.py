"""What a method is. To add one, write its class and list it in `choice.py`."""

from abc import abstractmethod
from collections.abc import Sequence

from tensmith.backends.choice import BaseMethod
from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import Register
from tensmith.backends.cpu.methods import remade
from tensmith.backends.cpu.methods.balance import balance_of
from tensmith.backends.cpu.methods.layer import FEW_CHANNELS, Layer
from tensmith.backends.cpu.panels import Reader
from tensmith.backends.cpu.product import Product
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32
from tensmith.graph.sizes import Size
from tensmith.schedule.storage import Buffer, plain_weight
from tensmith.schedule.weights import Constant
from tensmith.schedule.work import Loops


class Method(BaseMethod[Layer, InstructionSet]):
    """One way to run a layer. Costs count the time of one multiply-add in the plain register tile."""

    runs_by_rows = False  # Whether it has `generate_rows`.

    def inaccurate(self, layer: Layer) -> str | None:
        """Why it would be less accurate than plain sums. This may read every weight, so only a winner is asked."""
        return None

    @abstractmethod
    def weights(self, layer: Layer, isa: InstructionSet) -> tuple[Buffer, ...]:
        """The layer's weights in the forms that it needs. They are only described here, and packed later.

        The first is the one that every call reads. Any others are small, or for rare inputs.
        """

    def prepared(
        self, layer: Layer, isa: InstructionSet, weights: Sequence[Buffer]
    ) -> tuple[list[Loops], Sequence[Buffer]]:
        """What must run first in each call, and the weights that `generate` then gets."""
        return [], weights

    def readers(self, layer: Layer, isa: InstructionSet) -> dict[Constant, Reader]:
        """How a lookup can read each matrix that the weights are made from in its packed form. Empty if it cannot."""
        return {}

    @abstractmethod
    def generate(self, product: Product, weights: Sequence[Buffer], target: Target) -> Code:
        """It must not look at the values of the weights: the code also serves other layers of the same shape."""

    def generate_rows(
        self, k: Emitter, product: Product, weights: Sequence[Buffer], first: Register, end: Register
    ) -> None:
        """Some rows of a convolution's images, counted on through the batch, inside a larger kernel."""
        raise NotImplementedError


def tile_cost(rows: Size, depth: Size, columns: Size, isa: InstructionSet) -> Size:
    """Columns fill whole vectors, used or not."""
    return sizes.maximum(rows, isa.fetch_cost) * depth * sizes.round_up(columns, isa.lanes)


def needs_one_float_matrix(layer: Layer, fewest_channels: int = FEW_CHANNELS) -> str | None:
    """What the methods that transform their weights have in common."""
    if not layer.is_constant:
        return "its weights are compressed or computed at run time"
    if layer.dtype != FLOAT32:
        return "its weights are integers"
    if layer.groups != 1:
        return "it has several groups or matrices"
    if layer.depth == 0 or layer.columns == 0:
        return "it is empty"
    if layer.window.kernel and sizes.bounds(layer.channels)[0] < fewest_channels:
        return f"it has fewer than {fewest_channels} input channels"
    return None


def needs_ordinary_weights(layer: Layer) -> str | None:
    """For methods whose rounding mixes inputs that the layer itself might keep apart."""
    if remade.is_remade(layer) and layer.fewest_rows < remade.FEWEST_ROWS:
        return (
            f"its weights are stored as {layer.stored.name}, and it may have too few rows to transform them each time"
        )
    return needs_trained_weights(layer)


def needs_trained_weights(layer: Layer) -> str | None:
    """Not ones that count, sum or select, whose results may be relied on to be exact."""
    return found if isinstance(found := layer.known.examined(balance_of), str) else None


def solid_steps(layer: Layer) -> tuple[Buffer, ...]:
    """Ones and zeros for the guard of a row. Nothing if all are solid, which spares it half of its work."""
    balance = layer.balance
    return () if (balance.solid | (balance.steps == 0)).all() else (plain_weight(balance.solid, FLOAT32),)
