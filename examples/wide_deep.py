"""Trains Wide & Deep on Criteo-format rows, quantizes it to int8, and predicts clicks with it in a new process.

Run it as `python examples/wide_deep.py [ROWS.tsv]`; it needs the extra `torch`. Each row of the table has a click (0 or
1), 13 whole numbers and 26 categories; an empty cell is missing. Without a file, rows are made up.
"""

import argparse
import csv
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
import timeit
import zlib
from itertools import dropwhile, islice, pairwise
from pathlib import Path
from unicodedata import normalize

import numpy as np

import tensmith
from tensmith.files import atomic_write

COUNTS, CATEGORIES, EMBEDDING, HIDDEN = 13, 26, 8, (256, 128, 64)
CALIBRATION_ROWS, TRAINING_BATCH, SERVING_BATCH = 60, 128, 256
TITLE_LINES = 10
# Spreadsheets write 5 as 5.0 or 5E+00. In 1.382 or 1,382 the mark could as well stand between thousands.
WHOLE = re.compile(r"[+-]?(\d{1,30}([.,]00?)?|\d([.,]\d+)?[eE]\+?[0-2]?\d)", re.ASCII)


def read_table(path, limit):
    """Each row with its line's number. A title and a header may stand above them, and the separator is found."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            start = "".join(islice(file, TITLE_LINES + 5))
            file.seek(0)
            reader = csv.reader(file, delimiter=max("\t,;|", key=start.count), skipinitialspace=True)
            rows = (
                (reader.line_num, [normalize("NFC", cell.strip()) for cell in row])
                for row in reader
                if "".join(row).strip()
            )
            below = dropwhile(lambda entry: entry[0] <= TITLE_LINES and is_heading(entry[1]), rows)
            yield from islice(below, limit)
    except (UnicodeError, csv.Error):
        raise tensmith.InputError(f"{path} is not a table in UTF-8; save it so") from None


def is_heading(cells):
    """It has no number, or else only numbers the columns."""
    return not any(map(WHOLE.fullmatch, cells[: 1 + COUNTS])) or cells == [*map(str, range(len(cells)))]


def whole(cell, number):
    if not WHOLE.fullmatch(cell := cell or "0"):
        raise tensmith.InputError(f"line {number}: {cell[:40]!r} is not a whole number in plain digits")
    return float(cell.replace(",", "."))


def encoded(table, buckets):
    """The clicks, and one float row each: the logarithms of its counts, then the hashes of its categories."""
    clicks, rows, width = [], [], 1 + COUNTS + CATEGORIES
    for number, cells in table:
        if len(cells) < width or any(cells[width:]) or not cells[0] or whole(cells[0], number) not in (0, 1):
            raise tensmith.InputError(
                f"line {number} has {len(cells)} cells, and not a click, {COUNTS} integers and {CATEGORIES} categories"
            )
        clicks.append(whole(cells[0], number))
        counts = [np.arcsinh(whole(cell, number)) for cell in cells[1 : 1 + COUNTS]]  # Like a logarithm, also below 1.
        rows.append(counts + [zlib.crc32(cell.encode()) % buckets for cell in cells[1 + COUNTS : width]])
    return np.array(clicks, np.float32), np.array(rows, np.float32)


def synthetic_rows(count):
    """Clicks that follow from the counts and the categories, with noise."""
    random = np.random.default_rng(0)
    counts, categories = random.geometric(0.1, (count, COUNTS)), random.zipf(1.5, (count, CATEGORIES)) % 5000
    appeal = np.log(counts) @ random.normal(0, 0.4, COUNTS) + random.normal(0, 0.3, 5000)[categories].sum(1)
    clicks = appeal - appeal.mean() + random.logistic(size=count) > 1
    for click, numbers, names in zip(clicks, counts, categories, strict=True):
        yield [str(int(click)), *map(str, numbers), *(f"{name:08x}" for name in names)]


def wide_deep(buckets):
    import torch  # Not at the top: the process that predicts has no need of it.
    from torch import nn

    class WideDeep(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = nn.ModuleList(nn.Embedding(buckets, EMBEDDING) for _ in range(CATEGORIES))
            for table in self.tables:
                nn.init.normal_(table.weight, std=0.02)
            sizes = (CATEGORIES * EMBEDDING + COUNTS, *HIDDEN)
            hidden = [layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b), nn.ReLU())]
            self.deep, self.wide = nn.Sequential(*hidden, nn.Linear(sizes[-1], 1)), nn.Linear(COUNTS, 1)

        def forward(self, rows):
            counts, ids = rows[:, :COUNTS], rows[:, COUNTS:].long()
            embedded = [table(ids[:, place]) for place, table in enumerate(self.tables)]
            return torch.sigmoid(0.5 * (self.wide(counts) + self.deep(torch.cat([*embedded, counts], 1))))

    torch.manual_seed(0)
    return WideDeep()


def start_from(network, path):
    """Takes each layer whose name and shape match, and reports the others."""
    import torch

    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        saved = {name.removeprefix("module."): value for name, value in saved.get("state_dict", saved).items()}
        shapes = {name: tuple(value.shape) for name, value in saved.items()}
    except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, KeyError, IndexError):
        raise tensmith.InputError(f"{path} is not a state dict saved by torch.save") from None
    wanted = {name: tuple(value.shape) for name, value in network.state_dict().items()}
    matching = {name: saved[name] for name in wanted if shapes.get(name) == wanted[name]}
    network.load_state_dict(matching, strict=False)
    print(f"Took {len(matching)} of {len(wanted)} tensors from {path}")
    for name in (name for name in wanted | shapes if name not in matching):
        found, needed = shapes.get(name, "nothing"), wanted.get(name, "nothing")
        print(f"  did not match: {name!r} is {found} in the checkpoint and {needed} in the model")


def train(network, clicks, rows, epochs):
    import torch

    clicks, rows = torch.from_numpy(clicks), torch.from_numpy(rows)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    for epoch in range(epochs):
        losses = []
        for batch in torch.randperm(len(rows)).split(TRAINING_BATCH):
            loss = torch.nn.functional.binary_cross_entropy(network(rows[batch])[:, 0], clicks[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"Epoch {epoch + 1}: loss {statistics.mean(losses):.4f}")


def auc(clicks, scores):
    """The chance that a clicked row scores above one that was not, a tie counting as half."""
    others = np.sort(scores[clicks == 0])
    below = [np.searchsorted(others, scores[clicks == 1], side) for side in ("left", "right")]
    return float(np.mean(below)) / len(others)


def predict(folder, device):
    with np.load(folder / "test.npz") as test:
        clicks, rows = test["clicks"], test["rows"]
    for label in ("float", "int8"):
        path, batch = folder / f"{label}.onnx", rows[:SERVING_BATCH]
        model = tensmith.compile(path, device, shapes={"rows": batch.shape})
        scores = np.concatenate([model(rows[at : at + SERVING_BATCH])[:, 0] for at in range(0, len(rows), len(batch))])
        np.save(folder / f"{label}.npy", scores)
        seconds = statistics.median(timeit.repeat(lambda: model(batch), repeat=25, number=4)) / 4  # noqa: B023
        figures = f"AUC {auc(clicks, scores):.4f}, {len(batch) / seconds:,.0f} rows/s on {device}"
        print(f"{label + ':':6} {figures}, {path.stat().st_size / 1e3:,.0f} kB")


def run(arguments, folder):
    import torch

    if arguments.rows:
        clicks, rows = encoded(read_table(arguments.rows, arguments.limit), arguments.buckets)
    else:
        print("No file was given, so the rows are synthetic")
        clicks, rows = encoded(enumerate(synthetic_rows(min(arguments.limit, 10_000))), arguments.buckets)
    split = len(rows) * 4 // 5
    if len(set(clicks[split:])) < 2:
        raise tensmith.InputError("there are too few rows: the last fifth must have clicks and rows without")
    print(f"{split:,} rows to train on, and {len(rows) - split:,} to test")
    network = wide_deep(arguments.buckets)
    if arguments.checkpoint:
        start_from(network, arguments.checkpoint)
    train(network, clicks[:split], rows[:split], arguments.epochs)
    with atomic_write(folder / "trained.pt") as file:
        torch.save(network.state_dict(), file)
    np.savez(folder / "test.npz", clicks=clicks[split:], rows=rows[split:])

    example, axes = (torch.from_numpy(rows[:2]),), {"rows": {0: "batch"}}
    tensmith.export(network.eval(), example, folder / "float.onnx", input_names=["rows"], dynamic_axes=axes)
    # The ids are floats in the same row as the counts. Only what a layer multiplies is quantized, so they stay exact.
    calibration = {"rows": np.random.default_rng(0).permutation(rows[:split])[:CALIBRATION_ROWS]}
    result = tensmith.quantize(folder / "float.onnx", calibration=calibration, seconds=0)
    result.save(folder / "int8.onnx")
    before, after, error = result.report.before, result.report.after, result.report.accuracy.error
    print(f"Quantized: {before.bytes / after.bytes:.2f}x smaller, error {error:.2g} on held-out rows", flush=True)
    return subprocess.run([sys.executable, __file__, "--predict", folder, "--device", arguments.device]).returncode


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="?", type=Path, help="Criteo-format rows")
    parser.add_argument("--limit", type=int, default=1_000_000, help="read at most this many")
    parser.add_argument("--checkpoint", type=Path, help="a state dict to start from, such as a kept trained.pt")
    parser.add_argument("--epochs", type=int, default=2, help="0 uses the checkpoint as it is")
    parser.add_argument("--buckets", type=int, default=1000, help="the rows of each embedding table")
    parser.add_argument("--device", default="cpu", help="where to predict")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the models and the predictions here")
    parser.add_argument("--predict", type=Path, metavar="FOLDER", help="only predict, with the files kept there")
    arguments = parser.parse_args(argv)
    if arguments.limit < 1 or not 1 <= arguments.buckets <= 2**24:
        parser.error("the limit must be at least 1, and the buckets from 1 to 2**24, the last exact float32")
    try:
        if arguments.predict:
            return predict(arguments.predict, arguments.device)
        with tempfile.TemporaryDirectory() as temporary:
            folder = arguments.keep or Path(temporary)
            folder.mkdir(parents=True, exist_ok=True)
            return run(arguments, folder)
    except (tensmith.TensmithError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
