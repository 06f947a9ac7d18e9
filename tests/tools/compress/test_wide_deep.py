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


def test_missing_fields_are_read_and_a_short_line_is_named():
    line = "1\t-1" + "\t" * 38 + "\r\n"
    assert np.isfinite(wide_deep.encoded([line, "\n"], 10)[1]).all()
    with pytest.raises(InputError, match="line 2"):
        wide_deep.encoded([line, "1,2,3"], 10)
