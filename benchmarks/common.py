"""What the benchmarks share: the folder of models, and how results are printed."""

import argparse
import os
import platform
import subprocess
import sys
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from tensmith.tools.measure.engines import Job
from tensmith.tools.measure.processor import processor_name
from tensmith.tools.measure.worker import Worker

ROOT = Path(__file__).parent.parent


def parser_with_models(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--models", type=Path, default=ROOT / "build/models", help="missing models are exported here")
    return parser


def model_and_feeds(
    folder: Path, name: str, batch: int | None = None, builder: str = "benchmarks.models"
) -> tuple[Path, dict[str, np.ndarray]]:
    """A model's file and inputs, which are repeated to fill `batch`. The module `builder` makes one that is missing."""
    folder = folder.resolve()
    if not (folder / f"{name}.npz").exists():
        # In a process of its own, so that PyTorch's threads and memory are gone before anything is timed.
        command = [sys.executable, "-m", builder, str(folder), name]
        subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=True)
    with np.load(folder / f"{name}.npz") as file:
        feeds = {key: np.resize(array, (batch, *array.shape[1:])) if batch else array for key, array in file.items()}
    return folder / f"{name}.onnx", feeds


def cache_in(folder: str):
    """For a `with` block, in this process and those that it starts."""
    return mock.patch.dict(os.environ, TENSMITH_CACHE=folder, TENSMITH_CACHE_MB="10000")


class FirstAnswer(NamedTuple):
    seconds: float
    peak_megabytes: float
    outputs: dict


def first_answer(job: Job) -> FirstAnswer:
    """From the start of a fresh process."""
    with Worker(job) as worker:
        return FirstAnswer(worker.startup_seconds, (worker.peak_memory() or 0) / 1e6, worker.started.outputs)


def print_header(*titles: str) -> None:
    """The head of a Markdown table whose first column is text and whose others are numbers."""
    print_row(*titles)
    print("|---|" + "--:|" * (len(titles) - 1))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def milliseconds(value: float) -> str:
    return f"{value:,.1f}" if value >= 10 else f"{value:.2f}" if value >= 1 else f"{value:.3f}"


def print_machine(packages: Iterable[str]) -> None:
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    print(f"\n{processor_name()}, {platform.machine()}, {platform.system()}; {versions}")
