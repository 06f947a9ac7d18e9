"""Says why a result is no smaller than its source."""

from collections.abc import Mapping

from tensmith.errors import quoted
from tensmith.frontend.write.builder import KEPT
from tensmith.graph.dtypes import FLOATS
from tensmith.tools.compress.evaluation import Summary
from tensmith.tools.compress.layers import FEWEST_STORED, Layer
from tensmith.tools.compress.network import Network

_MOST_NAMED = 5
# Names and notes alone can change a file by this share.
_SAME_SIZE = 0.99


def leftovers_note(summary: Summary, network: Network, left: Mapping[Layer, str]) -> list[str]:
    """`left` gives the reason for each layer that was not made smaller."""
    if summary.after.bytes < _SAME_SIZE * summary.before.bytes:
        return []
    found = [(layer.weight.size, layer.name, why) for layer, why in left.items()]
    handled = {layer.source for layer in network.layers}
    for value, readers in network.graph.consumers.items():
        is_weight = value.array is not None and value.dtype in FLOATS and value.array.size >= FEWEST_STORED
        nodes = [node for node in readers if node and not network.has_bodies(node)]
        if is_weight and value not in handled and nodes and value.array is not None:
            op = nodes[0].attrs["node"].op_type if nodes[0].op == KEPT else nodes[0].op
            why = f"it is read by {quoted(op)}, and not as the finite float32 weight of a layer"
            found.append((value.array.size, value.name or next(iter(nodes[0].origins), op), why))
    found.sort(key=lambda entry: -entry[0])
    by_reason: dict[str, list[str]] = {}
    for count, name, why in found[:_MOST_NAMED]:
        by_reason.setdefault(why, []).append(f"{quoted(name)} ({count:,} weights)")
    named = [f"{', '.join(names)}: {why}" for why, names in by_reason.items()]
    named += [f"and {len(found) - _MOST_NAMED} more"] * (len(found) > _MOST_NAMED)
    cause = f"What stayed is {'; '.join(named)}" if named else "Its weights take less room than its nodes"
    return [f"the result is no smaller than its source. {cause}"]
