"""What a search can be asked for. It stands apart so that naming it does not import the rules."""

from dataclasses import dataclass

# Without a hint, costs are reckoned for one example whose other dynamic axes have this length.
TYPICAL_LENGTH = 128


@dataclass(frozen=True)
class Settings:
    """What makes one search differ from another."""

    budget: int | None = None  # The most candidates to try. By default it grows with the graph.
    disabled: tuple[str, ...] = ()
    favoured: tuple[str, ...] = ()  # These rules win close calls, which gives a tuner the runners-up to time.
    uphill: bool = True  # Otherwise it is greedy: a move is taken if it costs no more, and never looked behind.
    exact: bool = False  # Whether to keep to the rules that change no rounding.
