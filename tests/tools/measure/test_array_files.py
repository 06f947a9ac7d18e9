import ml_dtypes
import numpy as np
import pytest

from tensmith import InputError
from tensmith.runtime.program import Port
from tensmith.tools.measure.array_files import read_feeds, write_outputs

A, B = np.arange(3, dtype=np.float32), np.arange(4, dtype=np.float32)
PORTS = [Port(name, np.dtype("float32"), None) for name in ("a", "b")]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.save("k=1.npy", A)
    np.savez_compressed("named.npz", b=B, a=A)
    np.savez("unnamed.npz", A, B)
    np.save("pickle.npy", np.array([{}]))
    (tmp_path / "empty.npy").touch()
    (tmp_path / "cut.npz").write_bytes((tmp_path / "named.npz").read_bytes()[:100])
    (tmp_path / "cut.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-1])


@pytest.mark.parametrize(
    "arguments", [["named.npz"], ["unnamed.npz"], ["a.npy", "b.npy"], ["b.npy", "a=a.npy"], ["k=1.npy", "b=b.npy"]]
)
def test_every_spelling_gives_the_same_feeds(arguments):
    np.testing.assert_equal(read_feeds(arguments, PORTS), {"a": A, "b": B})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["no.npy"], "No such file"),
        (["named.npz", "a=a.npy"], "twice"),
        (["a=named.npz"], "holds 2 arrays"),
        (["named.npz", "a.npy"], "takes 2"),
        *(([name], "not a complete") for name in ("pickle.npy", "empty.npy", "cut.npz", "cut.npy")),
    ],
)
def test_bad_files_are_refused(arguments, cause):
    with pytest.raises(InputError, match=cause):
        read_feeds(arguments, PORTS)


def test_any_name_and_type_can_be_saved(tmp_path):
    outputs = {"file": A, "/x/y:0": B.astype(ml_dtypes.bfloat16), "list": [A, B], "words": np.array(["é"], object)}
    write_outputs(tmp_path / "out.npz", outputs)
    with np.load("out.npz") as saved:
        np.testing.assert_equal(dict(saved), {"file": A, "/x/y:0": B, "list.0": A, "list.1": B, "words": ["é"]})
    with pytest.raises(InputError, match="holds one array"):
        write_outputs(tmp_path / "out.npy", outputs)
