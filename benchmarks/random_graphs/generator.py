"""One seed gives one model, and inputs for it at three shapes."""

from benchmarks.random_graphs import motifs  # noqa: F401  (fills STEPS)
from benchmarks.random_graphs.builder import Builder
from benchmarks.random_graphs.operators import STEPS


def random_graph(seed: int):
    b = Builder(seed)
    rank, is_dynamic = b.pick(1, 2, 2, 3, 3, 3, 4, 4, 4, 4), b.chance(0.7)

    def size(axis):
        is_width = axis == (1 if rank == 4 else rank - 1)
        if is_dynamic and b.chance(0.1 if is_width else 0.7):
            return b.dynamic_sizes(1, 2, 3, 4) if axis == 0 else b.dynamic_sizes(1, 3, 4, 5, 6, 8, 9, 13)
        return b.pick(1, 3, 4, 8, 16, 17) if is_width else b.pick(1, 2, 3) if axis == 0 else b.pick(1, 4, 5, 7, 8)

    made, steps = [b.input([size(axis) for axis in range(rank)])], b.pick(2, 2, 3, 3, 4, 5)
    while len(made) <= steps:
        # Mostly a chain. A step from further back leaves a value with two readers.
        if y := b.attempt(b.pick(*STEPS), made[-1] if b.chance(0.85) else b.pick(*made)):
            made.append(y)
    read = {name for node in b.nodes for name in node.input}
    return b.finish([y for y in made[1:] if y.name not in read or b.chance(0.1)])
