"""What models pickled by release 0.1 call to get a further program. They name this module, so it must stay."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensmith.compiler.entry import Compiler
from tensmith.files import Stamp
from tensmith.options import Options
from tensmith.runtime.program import Program

if TYPE_CHECKING:
    from tensmith.frontend.source import Source


def _reopen(path: Path, stamps: dict[Path, Stamp]) -> Source:
    from tensmith.frontend.source import reopen

    return reopen(path, stamps)


class _Recompiler:
    reopen: Callable[[], Source]
    options: dict[str, Any] | Options

    def __call__(self, supplied: frozenset[str], example: Mapping[str, int], beside: Program | None = None) -> Program:
        if isinstance(self.options, dict):
            options = Options.of(**self.options)
        else:
            options = Options(**{name: value for name, value in vars(self.options).items() if name != "typical"})
        return Compiler(self.reopen().snapshot(), options, cached=True)(supplied, example, beside)
