import zlib

import numpy as np
import pytest
import torch

from examples import wide_deep
from tensmith import InputError


def test_the_example_trains_quantizes_and_predicts_from_a_partial_checkpoint(tmp_path, capfd):
    saved = wide_deep.wide_deep(300).state_dict() | {"wide.weight": torch.zeros(1, 5), "extra": torch.zeros(2)}
    torch.save(saved, tmp_path / "start.pt")
    options = ["--limit", "2000", "--buckets", "300", "--checkpoint", tmp_path / "start.pt", "--keep", tmp_path]
    assert wide_deep.main(list(map(str, options))) == 0
    out = capfd.readouterr().out
    assert "synthetic" in out and out.count("did not match") == 2 and out.count("rows/s") == 2
    exact, rounded = (np.load(tmp_path / f"{label}.npy") for label in ("float", "int8"))
    assert exact.std() > 0.02 and np.abs(exact - rounded).mean() < 0.005
    assert (tmp_path / "float.onnx").stat().st_size > 3 * (tmp_path / "int8.onnx").stat().st_size


def test_auc_counts_a_tie_as_half():
    assert wide_deep.auc(np.array([0, 0, 1, 1]), np.array([0.1, 0.5, 0.5, 0.9])) == 3.5 / 4


ROWS = [["1", "-1", "", *["5"] * 11, "a b", *[""] * 25], ["0", *["1382"] * 13, *["c"] * 26]]


def read(text, tmp_path):
    (path := tmp_path / "rows.csv").write_text(text, encoding="utf-8", newline="")
    return wide_deep.encoded(wide_deep.read_table(path, 9), 1000)


@pytest.mark.parametrize(
    ("above", "separator", "spelled"),
    [
        ("", "\t", str),
        ("\ufeffClicks, by day\r\n\r\n" + ",".join(f"c{n}" for n in range(40)) + "\r\n", ",", '"{}"'.format),
        (";".join(map(str, range(40))) + "\n", ";", lambda cell: cell + ".0" * cell[-1:].isdigit()),
    ],
)
def test_a_table_is_read_as_people_save_it(above, separator, spelled, tmp_path):
    clicks, rows = read(above + "".join(separator.join(map(spelled, row)) + "\r\n" for row in ROWS), tmp_path)
    assert clicks.tolist() == [1, 0] and rows[0, 13] == zlib.crc32(b"a b") % 1000
    np.testing.assert_allclose(np.sinh(rows[:, :3]), [[-1, 0, 5], [1382] * 3], rtol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("\tc\n", "\n", "line 2 has 39 cells"), ("1382", "1.382", "'1.382'"), ("1\t-", "n/a\t-", "line 1")],
)
def test_a_short_row_or_a_doubtful_number_is_named(old, new, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read("".join("\t".join(row) + "\n" for row in ROWS).replace(old, new), tmp_path)
