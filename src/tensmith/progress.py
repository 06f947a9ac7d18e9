"""How long work tells its caller where it has got to."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # The stage, the steps done, and the steps in all.


def silently(stage: str, done: int, total: int) -> None:
    pass
