"""Calling a compiled model: what it takes, what it gives, and what it says about bad input."""

import numpy as np
import pytest

import tensmith
from tensmith.backends.cpu import objects
from tests.support import parse, random

TWO_OUTPUTS = "g (float[batch,3,4,5] image, float[batch,1,1,1] gain) => (z, a) { z = Mul(image, gain)  a = Neg(image) }"


@pytest.fixture(scope="module")
def model():
    return tensmith.compile(parse(TWO_OUTPUTS))


def feeds(batch=2):
    return {"image": random(batch, 3, 4, 5), "gain": random(batch, 1, 1, 1)}


def test_outputs_are_fresh_and_in_the_graphs_order(model):
    given = feeds()
    first, second = model.run(given), model.run(given)
    assert list(first) == ["z", "a"]
    assert not np.shares_memory(first["z"], second["z"])
    np.testing.assert_array_equal(second["z"], given["image"] * given["gain"])
    np.testing.assert_array_equal(model(*given.values())[1], -given["image"])


def test_an_input_a_constant_and_a_repeat_come_out_as_copies():
    text = "g (float[2] x) => (a, b, c, d) { a = Identity(x)  b = Identity(w)  c = Neg(x)  d = Identity(c) }"
    model, x = tensmith.compile(parse(text, w=np.float32([1, 2]))), np.float32([3, 4])
    for _ in range(2):
        outputs = model(x)
        assert [y.tolist() for y in outputs] == [[3, 4], [1, 2], [-3, -4], [-3, -4]]
        assert not np.shares_memory(outputs[2], outputs[3])
        for y in outputs:
            y[:] = 0


def test_a_new_batch_size_compiles_nothing(model):
    before = objects._remembered.cache_info()
    for batch in (0, 1, 7, 33):
        assert model.run(feeds(batch))["z"].shape == (batch, 3, 4, 5)
    assert objects._remembered.cache_info() == before


def unaligned(x):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, -1)[..., ::2],
        unaligned,
        read_only,
        lambda x: x.astype(">f4"),
        np.ndarray.tolist,
    ],
)
def test_any_form_of_array_works(model, form):
    given = feeds()
    model.run(given)
    np.testing.assert_array_equal(model.run(given | {"image": form(given["image"])})["a"], -given["image"])


def test_results_go_into_the_callers_arrays(model, tmp_path):
    given = feeds()
    expected = model.run(given)
    out = {"z": np.lib.format.open_memmap(tmp_path / "z.npy", "w+", np.float32, (2, 3, 4, 5)), "a": given["image"]}
    results = model.run(given, out=out)
    for name in out:
        assert results[name] is out[name]
        np.testing.assert_array_equal(out[name], expected[name])
    with pytest.raises(tensmith.InputError, match=r'out\["z"\] is float32 \(3,\)'):
        model.run(given, out={"z": np.empty(3, np.float32)})


def test_torch_tensors_in_give_torch_tensors_out(model):
    torch = pytest.importorskip("torch")
    image, gain = map(torch.from_numpy, feeds().values())
    assert torch.equal(model(image, gain)[0], image * gain)
    with pytest.raises(tensmith.InputError, match="gradients"):
        model(image.requires_grad_(), gain)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"imag": 1}, 'no input "imag". Did you mean "image"'),
        ({"gain": None}, 'input "gain" is missing'),
        ({"image": random(2, 4, 5, 3)}, r"expects \(batch, 3, 4, 5\). Is the image channels-last"),
        ({"image": random(3, 4, 5)}, "batch axis missing"),
        ({"image": random(2, 3, 4, 5, dtype=float)}, "is float64; the model expects float32"),
        ({"gain": random(3, 1, 1, 1)}, "sizes 2 and 3 cannot be broadcast"),
        ({"gain": [[1], []]}, "not an array"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_the_model_usable(model, change, message):
    with pytest.raises(tensmith.InputError, match=message):
        model.run({name: x for name, x in (feeds() | change).items() if x is not None})
    assert model.run(feeds())["z"].shape == (2, 3, 4, 5)


@pytest.mark.parametrize(
    "option", [{"threads": 0}, {"device": "abacus"}, {"precision": "fp8"}, {"shapes": {"image": (1,)}}]
)
def test_a_bad_option_is_refused(option):
    with pytest.raises(tensmith.TensmithError):
        tensmith.compile(parse(TWO_OUTPUTS), **option)
