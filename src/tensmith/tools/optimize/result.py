"""What every function that makes a new ONNX model returns."""

import os
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import onnx

from tensmith.frontend.exports import Origin
from tensmith.frontend.write.saving import save_model

Report = TypeVar("Report")


@dataclass(frozen=True)
class Result(Generic[Report]):
    """`model` holds all of its weights, whether or not the source kept them in other files."""

    model: onnx.ModelProto = field(repr=False)
    report: Report
    _origin: Origin | None = field(default=None, repr=False, compare=False)  # If the source was a PyTorch module.

    def __getstate__(self) -> dict[str, object]:
        return {"model": self.model, "report": self.report}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model atomically. Weights of over 2 GB go into a second file beside it."""
        save_model(self.model, path)
