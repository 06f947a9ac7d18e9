import itertools

import numpy as np
import pytest
from PIL import Image

from tensmith import InputError
from tensmith.runtime.program import Port
from tensmith.tools.compress import samples
from tensmith.tools.compress.sample_files import Normalization
from tests.support import random

FLOAT = np.dtype(np.float32)
X = random(20, 6)


def gathered(calibration, shape=("n", 6), normalization=None):
    found = samples.gather_samples(calibration, [Port("x", FLOAT, shape)], normalization or Normalization())
    return [[feeds["x"] for feeds in part] for part in found[:2]]


@pytest.mark.parametrize("shape", [("n", 6), (1, 6)])
@pytest.mark.parametrize(
    "form", ["npz", "npy", "folder", "generator", "stacked", "float64", "no batch axis", "labelled", "extra axis"]
)
def test_every_form_gives_each_row_once_and_holds_a_quarter_out(form, shape, tmp_path):
    np.savez(tmp_path / "all.npz", x=X)
    np.save(tmp_path / "all.npy", X)
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/._0.npy").write_text("a resource fork")
    for place, row in enumerate(X):
        np.save(tmp_path / f"rows/{place}.npy", row)
    forms = {
        "npz": tmp_path / "all.npz",
        "npy": [str(tmp_path / "all.npy")],
        "folder": tmp_path / "rows",
        "generator": ({"x": row[None]} for row in X),
        "stacked": {"x": X, "labels": np.arange(20)},
        "float64": X.astype(float),
        "no batch axis": list(X),
        "labelled": [(X[:10], np.zeros(10)), (X[10:], np.ones(10))],
        "extra axis": {"x": X[:, None]},
    }
    fitting, held_out = gathered(forms[form], shape)
    assert len(np.concatenate(held_out)) == 5
    np.testing.assert_array_equal(np.sort(np.concatenate(fitting + held_out), 0), np.sort(X, 0), strict=True)


def test_a_loader_that_reuses_its_buffer_and_never_ends(monkeypatch):
    def loader():
        buffer = np.zeros((1, 6), FLOAT)
        for count in itertools.count():
            buffer[:] = count
            yield {"x": buffer}

    monkeypatch.setattr(samples, "MOST_BATCHES", 40)
    fitting, held_out = gathered(loader())
    assert sorted(x[0, 0] for x in fitting + held_out) == list(range(40))


@pytest.mark.parametrize("shape", [("n", 3, 4, 5), (1, 4, 5, 3)])
def test_photos_of_any_size_and_mode_are_normalised(shape, tmp_path):
    Image.new("RGBA", (31, 17), (255, 51, 0, 255)).save(tmp_path / "a.PNG")
    Image.fromarray(np.full((9, 9), 51 * 257, np.uint16)).save(tmp_path / "b.png")
    found = np.concatenate([*itertools.chain(*gathered(tmp_path, shape, Normalization((0.5, 0.2, 0), 0.5)))])
    assert found.shape == (2, *shape[1:])
    pixels = (found if shape[3] == 3 else np.moveaxis(found, 1, 3))[:, 2, 2]
    np.testing.assert_allclose(sorted(pixels.tolist()), [[-0.6, 0, 0.4], [1, 0, 0]], atol=1e-6)
    for normalization, message in ((Normalization(), "--mean"), (Normalization(128, 64), "divide")):
        with pytest.raises(InputError, match=message):
            gathered(tmp_path, shape, normalization)
    (tmp_path / "c.jpg").write_text("<html>")
    with pytest.raises(InputError, match=r"cannot read the photo .*c\.jpg"):
        gathered(tmp_path, shape, Normalization(0, 1))


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        ("a.pgm", np.uint8, 255),
        ("a.pgm", np.uint16, 65535),
        ("a.tif", ">u2", 65535),
        ("a.tif", np.int32, 65535),
        ("a.tif", np.float32, 1),
    ],
)
def test_grey_photos_of_any_depth_keep_all_their_bits(name, dtype, white, tmp_path):
    stored = (np.linspace(0, 1, 20).reshape(4, 5) * white).astype(dtype)
    Image.fromarray(stored).save(tmp_path / name)
    (found,), _ = gathered(tmp_path, (1, 3, 4, 5), Normalization(0, 1))
    np.testing.assert_allclose(found, np.broadcast_to(stored / white, found.shape), atol=1e-6)


def test_a_pgm_has_its_own_white_and_floats_far_beyond_white_are_refused(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 2 1 4095\n" + np.array([819, 4095], ">u2").tobytes())
    np.testing.assert_allclose(gathered(tmp_path, (1, 1, 1, 2), Normalization(0, 1))[0][0].ravel(), [0.2, 1], atol=1e-4)
    Image.fromarray(np.float32([[0, 255]])).save(tmp_path / "b.tif")
    with pytest.raises(InputError, match=r"^the photo .*b\.tif.* from 0 to 255, not from 0 to 1"):
        gathered(tmp_path, (1, 1, 1, 2), Normalization(0, 1))


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([], "empty"),
        (X[:0], "empty"),
        ([{"x": X}, {"x": X[:, :5]}], r"sample 1.*shape \(20, 5\)"),
        ([{"x": X.astype(float) * 1e300}], "infinity"),
        ([{"xs": X}], 'Did you mean "x"'),
        ([{}], "missing"),
        ([{"x": X.astype(int)}], "int64"),
        ("no such file.npz", "cannot read"),
        (3, "iterable"),
    ],
)
def test_bad_data_is_named(calibration, message):
    with pytest.raises(InputError, match=message):
        gathered(calibration)
