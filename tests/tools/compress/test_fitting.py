import pytest

import tensmith
from tests.tools.compress.models import error, mlp, rows


def test_fit_gives_the_fastest_that_keeps_both_limits():
    result = tensmith.fit(mlp(), "20kB", rows(128), max_error=0.02, seconds=0.01)
    assert result.model.ByteSize() <= 20_000 and error(result.model, mlp(), rows(64, seed=3)) < 0.03
    tried = result.report.tried
    fitting = [attempt for attempt in tried if attempt.bytes <= 20_000 and attempt.accuracy.error <= 0.02]
    assert 1 < len(fitting) < len(tried) and any("channels" in attempt.recipe for attempt in tried)
    assert result.report.recipe == max(fitting, key=lambda attempt: attempt.speedup).recipe


def test_the_guard_stops_once_the_model_is_too_large():
    with pytest.raises(tensmith.CheckError, match=r"small enough is .*\(int4 weights\)") as caught:
        tensmith.fit(mlp(), "10kB", rows(64), max_error=1e-5, seconds=0)
    (guarded,) = (attempt for attempt in caught.value.tried if "layer(s)" in attempt.recipe)
    assert guarded.recipe == "int4 weights, 1 layer(s) in float32" and not guarded.within_size


@pytest.mark.parametrize("size", [0, -5, "big", "30 parsecs", 1e400])
def test_a_bad_size_is_refused(size):
    with pytest.raises(tensmith.InputError, match="max_size"):
        tensmith.fit(mlp(), size)
