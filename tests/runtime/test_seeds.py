import multiprocessing
import sys

import numpy as np
import pytest

import tensmith
from tests.support import parse

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]


def distinct_draws(draw):
    """Among two forked workers and their parent."""
    context = multiprocessing.get_context("fork")
    drawn = context.Queue()
    workers = [context.Process(target=lambda: drawn.put(draw().tobytes())) for _ in range(2)]
    for worker in workers:
        worker.start()
    draws = {drawn.get(timeout=60) for _ in workers}
    for worker in workers:
        worker.join()
    return len(draws | {draw().tobytes()})


@pytest.mark.parametrize("node", ["Dropout(x, half, yes)", "RandomNormalLike(x)"])
@pytest.mark.parametrize(("seed", "distinct"), [(None, 3), (5, 1)])
def test_forked_workers_draw_their_own_numbers_unless_seeded(node, seed, distinct):
    source = parse(f"g (float[256] x) => (float[256] y) {{ y = {node} }}", half=np.float32(0.5), yes=True)
    model = tensmith.compile(source, seed=seed, threads=1)
    for _ in ("before the parent has drawn", "after"):
        assert distinct_draws(lambda: model(np.ones(256, np.float32))) == distinct


def test_so_does_the_fused_pytorch_layer():
    torch = pytest.importorskip("torch")
    from tensmith.torch import InstanceNormDropout

    layer, x = InstanceNormDropout(2, dropout_p=0.5), torch.randn(1, 2, 12, 12)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        layer(x)
        torch.default_generator.manual_seed(2**60 + 1)  # As PyTorch seeds itself.
        assert distinct_draws(lambda: layer(x).numpy()) == 3
        torch.manual_seed(5)
        assert distinct_draws(lambda: layer(x).numpy()) == 1
