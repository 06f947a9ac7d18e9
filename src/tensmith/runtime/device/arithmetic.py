"""A segment's sizes, quickly. A decoder has a thousand to work out in each step, and a device has no scripts."""

from collections.abc import Callable
from functools import cached_property

from tensmith.graph.arithmetic import OPERATIONS
from tensmith.runtime.segment import Arithmetic

# Others are calls.
_INLINE = {
    "add": "{} + {}",
    "mul": "{} * {}",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
    "nonnegative": "1 if {} >= 0 else 0",
    "zero": "0 if {} else 1",
    "select": "{1} if {0} else {2}",
}
# Writing the function takes as long as this many evaluations without it.
_WORTH_WRITING = 40


class CompiledArithmetic(Arithmetic):
    """Once many sizes have come, the tape becomes one Python function."""

    _calls = 0

    @cached_property
    def _function(self) -> Callable[..., list[int]]:
        tape = self._segment.tape
        names = [*(f"r{n}" for n in range(len(tape.symbols))), *(f"({number:d})" for number in tape.constants)]
        lines = [f"def registers({', '.join(names[: len(tape.symbols)])}):"]
        for op, operands in tape.operations:
            given = [names[n] for n in operands]
            names.append(f"r{len(names)}")
            value = _INLINE[op].format(*given) if op in _INLINE else f"{op}({', '.join(given)})"
            lines.append(f"    {names[-1]} = {value}")
        namespace = dict(OPERATIONS)
        exec("\n".join([*lines, f"    return [{', '.join(names)}]"]), namespace)
        return namespace["registers"]  # type: ignore[return-value]

    def registers(self, symbols: tuple[int, ...]) -> list[int]:
        self._calls += 1
        return self._function(*symbols) if self._calls > _WORTH_WRITING else super().registers(symbols)
