"""What has a hand-written kernel on the CPU runs on a device too: as loops, or as a fallback."""

import numpy as np

import tensmith
from tensmith.runtime.device.vendors import INTERPRETER
from tests.backends.triton.harness import outputs
from tests.support import assert_same, check, onnxruntime_outputs, parse, random


def test_selection_falls_back():
    model = parse(
        """g (float[1, N, 4] boxes, float[1, 2, N] scores) => (top, places, kept, found, some) {
            top, places = TopK(scores, three)  kept = NonMaxSuppression(boxes, scores, three, half)
            high = Greater(scores, half)  found = NonZero(high)  flat = Reshape(high, all)
            some = Compress(boxes, flat) }""",
        three=[3],
        half=np.float32([0.5]),
        all=[-1],
    )
    compiled = check(model, {"boxes": random(1, 19, 4), "scores": random(1, 2, 19)}, strict=False, device=INTERPRETER)
    assert {fallback.op for fallback in compiled.fallbacks} == {"TopK", "NonMaxSuppression", "NonZero", "Compress"}


def test_transforms_and_windows_are_native():
    model = parse(
        """g (float[1, 75] x, float[1, 2, 5, 6] image) => (y, prime, pooled, spread) {
            y = STFT(x, step, window)  prime = STFT(x, step, , length)
            pooled = RoiAlign <sampling_ratio = 2> (image, box, zero)  spread = ConvTranspose(image, w) }""",
        step=3,
        window=random(72),
        length=17,
        box=np.float32([[0, 1, 4, 3]]),
        zero=[0],
        w=random(2, 1, 2, 2),
    )
    feeds = {"x": random(1, 75), "image": random(1, 2, 5, 6)}
    for found, expected in zip(outputs(model, feeds), onnxruntime_outputs(model, feeds), strict=True):
        assert_same(found, expected, atol=2e-4)


def test_a_seed_draws_the_same_numbers_as_on_the_cpu():
    model = parse("g (float[N] x) => (y) { y = RandomNormalLike(x) }")
    there, here = (tensmith.compile(model, device, strict=True, seed=5)(random(33)) for device in (INTERPRETER, "cpu"))
    assert_same(there, here)
