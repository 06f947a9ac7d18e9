import pytest

import tensmith
from tests.compress.models import error, mlp, rows


def test_fit_gives_the_fastest_that_keeps_both_limits():
    # Any recipe may win the timing, and static ranges need this many rows to hold on new ones.
    result = tensmith.fit(mlp(), "20kB", rows(1024), max_error=0.02, seconds=0.01)
    assert result.model.ByteSize() <= 20_000 and error(result.model, mlp(), rows(64, seed=3)) < 0.03
    tried = result.report.tried
    fitting = [attempt for attempt in tried if attempt.bytes <= 20_000 and attempt.accuracy.error <= 0.02]
    assert 1 < len(fitting) < len(tried) and any("channels" in attempt.recipe for attempt in tried)
    assert result.report.recipe == max(fitting, key=lambda attempt: attempt.speedup).recipe


@pytest.mark.parametrize("size", [0, -5, "big", "30 parsecs", 1e400])
def test_a_bad_size_is_refused(size):
    with pytest.raises(tensmith.InputError, match="max_size"):
        tensmith.fit(mlp(), size)
