"""What a search can be asked for. It stands apart so that naming it does not import the rules."""

from dataclasses import dataclass

# Without a hint, costs are reckoned for one example whose other dynamic axes have this length.
TYPICAL_LENGTH = 128


@dataclass(frozen=True)
class Settings:
    """The arguments of `superoptimize` that make one search differ from another."""

    budget: int | None = None
    disabled: tuple[str, ...] = ()
    favoured: tuple[str, ...] = ()
    uphill: bool = True
