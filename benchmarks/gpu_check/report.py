"""Runs every check and timing, and writes the table.

Groups of them run in child processes, several at once, because most of the time goes on compiling. A child stops at
its first failure, which may have spoilt its context on the device, and a new one takes up the rest.
"""

import argparse
import fcntl
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from tensmith.errors import TensmithError
from tensmith.files import atomic_write
from tensmith.runtime.device.device import open_device
from tensmith.runtime.system import usable_cores

ENGINES = ("tensmith", "eager", "torch.compile", "copy")
MARK = "row: "


def _groups(device):
    from benchmarks.gpu_check import checks, timings

    return timings.groups(device), checks.groups(device)


def child(arguments) -> None:
    timed, checked = ({title: f for group in each for title, f in group.items()} for each in _groups(arguments.device))
    with open(arguments.lock) as lock:

        @contextmanager
        def alone():
            fcntl.flock(lock, fcntl.LOCK_UN)
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
            fcntl.flock(lock, fcntl.LOCK_SH)

        fcntl.flock(lock, fcntl.LOCK_SH)
        for title in arguments.only:
            try:
                if title in timed:
                    row = timed[title](arguments.device, arguments.small, alone)
                else:
                    row = {"result": "ok", "note": checked[title](arguments.device, arguments.small)}
            except Exception as error:
                traceback.print_exc()
                row = {"result": "FAILED", "note": f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"}
            print(f"\n{MARK}{json.dumps(row)}", flush=True)
            if row["result"] == "FAILED":
                return


def run_group(titles, command, deadline) -> dict:
    rows = {}
    while waiting := [title for title in titles if title not in rows]:
        if (left := deadline - time.monotonic()) <= 0:
            return rows | {title: {"result": "FAILED", "note": "out of time"} for title in waiting}
        try:
            ended = subprocess.run([*command, "--only", *waiting], stdout=subprocess.PIPE, timeout=left, check=False)
            output, cause = ended.stdout, f"the process ended with status {ended.returncode}"
        except subprocess.TimeoutExpired as expired:
            output, cause = expired.stdout or b"", "out of time"
        lines = output.decode(errors="replace").splitlines()
        found = [json.loads(line.removeprefix(MARK)) for line in lines if line.startswith(MARK)]
        if not found or found[-1]["result"] != "FAILED":
            found.append({"result": "FAILED", "note": cause})
        rows |= dict(zip(waiting, found, strict=False))
    return rows


def table(heading: str, rows: dict) -> str:
    def line(*cells):
        return f"| {' | '.join(str(cell).replace('|', '/') for cell in cells)} |"

    lines = [heading, "", line("Check", "Result", "Note"), line(*["---"] * 3)]
    lines += [line(title, row["result"], row["note"]) for title, row in rows.items() if "ms" not in row]
    lines += ["", line("Median call, ms (queued)", *ENGINES, "Result", "Note"), line(*["---"] * (3 + len(ENGINES)))]
    for title, row in rows.items():
        if ms := row.get("ms"):
            times = (f"{ms[e]:.3f} ({row['queued'][e]:.3f})" if e in ms else "" for e in ENGINES)
            lines.append(line(title, *times, row["result"], row["note"]))
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--output", type=Path, default=Path("build/gpu-check.md"))
    parser.add_argument("--seconds", type=float, default=540, help="what has not finished by then fails")
    parser.add_argument("--small", action="store_true", help="tiny sizes, for the interpreter; times mean nothing")
    parser.add_argument("--only", nargs="+", metavar="TITLE", help="just these rows of the table")
    parser.add_argument("--lock", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    try:
        device = open_device(arguments.device)
    except TensmithError as error:
        parser.exit(2, f"{error}\n")
    if arguments.lock:
        child(arguments)
        return 0
    every = [list(group) for each in _groups(arguments.device) for group in each]
    if unknown := set(arguments.only or ()) - {title for group in every for title in group}:
        parser.error(f"there is no row {min(unknown)!r}")
    groups = [[title for title in group if title in (arguments.only or group)] for group in every]
    # Each child's memory on the device stays under about 4 GB.
    card = device.api and device.api.get_device_properties(device.place)
    workers = max(min(usable_cores() * 3 // 4, card.total_memory >> 32 if card else 1), 1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(workers) as pool:
        command = [sys.executable, "-m", __package__, "--device", arguments.device, "--lock", lock.name]
        command += ["--small"] * arguments.small
        results = pool.map(lambda titles: run_group(titles, command, deadline), groups)
        rows = {title: row for each in results for title, row in each.items()}
    versions = ", ".join(f"{name} {import_module(name).__version__}" for name in ("torch", "triton"))
    text = table(f"{card.name if card else device.name}, Python {platform.python_version()}, {versions}", rows)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(arguments.output) as file:
        file.write(text.encode())
    print(text)
    return int(any(row["result"] != "ok" for row in rows.values()))
