import numpy as np
import pytest

import tensmith
from tests.support import check, one_node, parse, random


def as_complex(x):
    return x.astype(float) @ np.array([1, 1j][: x.shape[-1]])


def assert_rows_close(actual, expected, axis=-1, tolerance=3e-6):
    """Each row is judged by its own size."""
    assert actual.shape[:-1] == expected.shape
    error, size = (np.linalg.norm(v, axis=axis) for v in (as_complex(actual) - expected, expected))
    assert (error <= tolerance * size).all()


def transforms(x, lengths, attributes="", axis=1, shape=None):
    """One DFT of `x` for each length."""
    names, kind = [f"y{n}" for n in lengths], {"float32": "float", "float64": "double"}.get(x.dtype.name, "float16")
    nodes = " ".join(f"y{n} = DFT {attributes} (x, n{n}, axis)" for n in lengths)
    text = f"g ({kind}{shape or list(x.shape)} x) => ({', '.join(names)}) {{ {nodes} }}"
    model = parse(text, 20, axis=np.array(axis), **{f"n{n}": np.array(n) for n in lengths})
    return tensmith.compile(model, strict=True).run({"x": x}).values()


@pytest.mark.parametrize("parts", [1, 2])
def test_every_radix_primes_and_long_rows(parts):
    lengths = [1, 2, 24, 35, 143, 101, 5000, 4099][parts - 1 :: 2 if parts == 1 else 1]
    x = random(11, 150, parts) * np.float32(10.0 ** np.arange(-5, 6))[:, None, None]
    for y, n in zip(transforms(x, lengths), lengths, strict=True):
        assert_rows_close(y, np.fft.fft(as_complex(x), n))


def test_inverse_and_one_sided_along_any_axis():
    lengths, real, spectrum = [20, 17, 9], random(3, 16, 5, 1), random(16, 5, 2)
    for y, n in zip(transforms(real, lengths, "<onesided = 1>", -3), lengths, strict=True):
        assert_rows_close(y, np.fft.rfft(as_complex(real), n, 1), 1)
    for attributes, expected in ("<inverse = 1>", np.fft.ifft), ("<inverse = 1, onesided = 1>", np.fft.irfft):
        for y, n in zip(transforms(spectrum, lengths, attributes, 0), lengths, strict=True):
            assert_rows_close(y, expected(as_complex(spectrum), n, 0), 0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-14), (np.float16, 1e-3)])
def test_other_floats(dtype, tolerance):
    x = random(5, 60, 2, dtype=dtype)
    for y, n in zip(transforms(x, [60, 19]), [60, 19], strict=True):
        assert y.dtype == dtype
        assert_rows_close(y, np.fft.fft(as_complex(x), n), tolerance=tolerance)


def test_a_length_that_is_known_only_at_run_time():
    compiled = tensmith.compile(parse("g (float[B, N, 1] x) => (y) { y = DFT(x) }"), strict=True)
    for rows, length in (3, 1), (1, 2), (9, 64), (2, 97), (1, 20011), (0, 5):
        assert_rows_close(compiled(x := random(rows, length, 1)), np.fft.fft(as_complex(x)))
    with pytest.raises(tensmith.InputError, match="a transform of length 0"):
        compiled(random(1, 0, 1))


def test_an_axis_that_is_known_only_at_run_time():
    compiled, x = (
        tensmith.compile(parse("g (float[4, 6, 1] x, int64 a) => (y) { y = DFT(x, , a) }", 20)),
        random(4, 6, 1),
    )
    for axis in (1, -3, 0):
        assert_rows_close(compiled(x, np.array(axis)), np.fft.fft(as_complex(x), axis=axis % 3), axis % 3)
    with pytest.raises(tensmith.InputError, match="along axis -1"):
        compiled(x, np.array(-1))
    assert not compiled.fallbacks


def test_rows_keep_to_themselves_and_whole_sums_stay_whole():
    x = random(9, 400, 1, dtype=np.int64).astype(np.float32)
    x[1], x[2, 7], x[3, 0] = 0, np.nan, -9999999
    for y in transforms(x, [400, 397], "<onesided = 1>"):
        assert not y[1].any() and np.isfinite(y[3:]).all()
        length = 400 if y.shape[1] == 201 else 397
        np.testing.assert_array_equal(y[4:, 0], [[total, 0] for total in x[4:, :length, 0].sum(1)])


@pytest.mark.parametrize("axes", ["B, N", "B, N, 1"])
def test_short_time_transforms(axes):
    model = parse(
        f"""g (float[{axes}] x, int64 step) => (a, b, c) {{
            a = STFT(x, step, window)  b = STFT <onesided = 0> (x, three, , length)
            c = STFT(x, three, window, twenty) }}""",
        window=np.hanning(20).astype(np.float32),
        three=np.array(3),
        length=np.array(16),
        twenty=np.array(20),
    )
    tail = (1,) * (axes.count(",") - 1)
    feeds = [{"x": random(*shape, *tail), "step": np.array(step)} for shape, step in [((2, 101), 7), ((1, 20), 50)]]
    compiled = check(model, *feeds, atol=1e-4)
    for samples, step, message in (18, 1, "shorter than a frame"), (30, 0, "step must be positive"):
        with pytest.raises(tensmith.InputError, match=message):
            compiled(random(1, samples, *tail), np.array(step))


def test_a_complex_signal_in_frames():
    x, window = random(2, 50, 2), random(7)
    model, feeds = one_node("STFT", [x, np.array(5), window], onesided=0)
    frames = np.lib.stride_tricks.sliding_window_view(as_complex(x), 7, 1)[:, ::5]
    assert_rows_close(tensmith.compile(model, strict=True).run(feeds)["y0"], np.fft.fft(frames * window))


def test_the_phase_that_pytorch_exports_is_finite_and_pi_in_real_bins():
    window = np.float32(0.5 - 0.5 * np.cos(np.arange(20) * np.pi / 10))
    levels = -np.abs(random(500, 1)) * np.ones(20, np.float32)  # All but two bins of these nearly cancel.
    model, feeds = one_node("STFT", [levels, np.array(5), window])
    y = tensmith.compile(model, strict=True).run(feeds)["y0"][:, 0]
    assert y.any(-1).all() and (y[:, 0, 1] > 0).all()
    np.testing.assert_allclose(as_complex(y), np.fft.rfft(levels.astype(float) * window), rtol=1e-5)
