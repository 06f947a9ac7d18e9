import pytest

from tests.support import check, parse, random


@pytest.mark.parametrize("keys", [1, 2, 4, 17, 18, 20])
def test_a_fixed_number_of_keys_that_leaves_a_short_last_vector(keys):
    model = parse(
        f"""g (float[2, 3, 8] q, float[2, 8, {keys}] k, float[2, {keys}, 8] v) => (float[2, 3, 8] y) {{
            scores = MatMul(q, k)
            weights = Softmax(scores)
            y = MatMul(weights, v) }}"""
    )
    check(model, {"q": random(2, 3, 8), "k": random(2, 8, keys), "v": random(2, keys, 8, seed=1)})
