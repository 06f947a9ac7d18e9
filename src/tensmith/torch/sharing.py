"""Several graphs of one module, whose packed weights are one array."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tensmith.runtime.model import Model
from tensmith.runtime.program import Program


def sharing(relatives: Sequence[Model], compile: Callable[[Program | None], Model]) -> Model:
    """`compile` is to extend the weights of a relative's program. All that had those then move over to the new ones."""
    firsts = {each: each._programs[0] for each in relatives if each.device == "cpu"}
    earlier = max(firsts.values(), key=lambda program: len(program.extents), default=None)
    model = compile(earlier)
    for relative, program in firsts.items():
        if earlier and program.weights is earlier.weights and model.device == "cpu":
            relative._replace_first(replace(program, weights=model._programs[0].weights))
    return model
