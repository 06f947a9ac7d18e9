"""Small models that between them need every kind of record that a program has."""

import subprocess
import sys

import numpy as np

from tests.support import parse, random

WEIGHT = random(7, 5)


def dense(weight=WEIGHT):
    text = "g (float[n, k] x) => (float[n, m] y) { p = MatMul(x, w) y = Relu(p) }"
    return parse(text.replace("k]", f"{len(weight)}]"), w=weight)


def broadcasting(weight=WEIGHT):
    """Its first program assumes that the two batch sizes are equal."""
    text = "g (float[n, k] x, float[m, k] z) => (float[a, b] y) { s = Add(x, z) y = MatMul(s, w) }"
    return parse(text.replace("k]", f"{len(weight)}]"), w=weight)


def squeezing():
    """The rank of its output depends on a size."""
    return parse("g (float[n, 3] x) => (y) { s = Squeeze(x) y = Neg(s) }".replace("(y)", "(float[] y)"))


def eventful():
    """A product, a lookup, a loop, a size that depends on data, and a fallback on strings."""
    return parse(
        """g (float[n, 7] x, float[m, 7] z, int64[t] rows, int64 turns)
        => (float[a, 5] y, float[k, 5] steps, int64[2, c] where, string[2] words)
        <string[2] both = {"one", "二"}, int64[2] order = {1, 0}> {
        s = Add(x, z) y = MatMul(s, w) picked = Gather(w, rows) where = NonZero(picked)
        top = ReduceMax<axes=[0], keepdims=0>(y)
        last, steps = Loop(turns, , top) <body = b (int64 i, bool c, float[5] v) => (bool d, float[5] u, float[5] o) {
            d = Identity(c) u = Add(v, v) o = Neg(u) }>
        joined = Gather(both, order) words = Gather(joined, rows) }""",
        w=np.arange(35, dtype=np.float32).reshape(7, 5) % 4 - 1,
    )


def eventful_feeds(n, m):
    return {"x": random(n, 7), "z": random(m, 7, seed=1), "rows": np.array([1, 0]), "turns": np.array(n)}


def python(code, *arguments, **options):
    """What the code prints in a fresh process."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
