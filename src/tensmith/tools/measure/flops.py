"""How much arithmetic a model spells out."""

from tensmith.errors import UnsupportedError
from tensmith.frontend.read.model import import_graph, ports
from tensmith.frontend.source import SourceLike, load_source
from tensmith.graph import sizes
from tensmith.ops.build import flops_of
from tensmith.options import Shapes, typical_sizes
from tensmith.schedule.lowering import lower


def count_flops(source: SourceLike, shapes: Shapes | None = None) -> int:
    """Of the model as it is written, a multiply-add counting as two. Subgraphs and fallbacks are left out."""
    opened = load_source(source)
    typical = typical_sizes(ports(opened)[0], shapes)
    graph = import_graph(opened, example=typical)
    with graph.facts.active():
        total = sizes.total(map(flops_of, lower(graph).nodes))
    if any(variable.label not in typical for variable in sizes.variables(total)):
        raise UnsupportedError("the model's amount of work depends on the values of its inputs")
    return sizes.evaluate(total, typical.__getitem__)
