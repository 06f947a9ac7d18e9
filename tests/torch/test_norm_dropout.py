import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tensmith
from tensmith.torch import InstanceNormDropout
from tests.ops.test_dropout import ONES, assert_independent

CHANNELS = 19
LAYOUTS = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["planes", "pixels"])


def pair(**options):
    """The layer with random parameters, and PyTorch's norm in float64 with the same."""
    torch.manual_seed(0)
    ours = InstanceNormDropout(CHANNELS, **options)
    for parameter in ours.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    theirs = nn.InstanceNorm2d(CHANNELS, affine=ours.affine, track_running_stats=ours.track_running_stats).double()
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def images(layout=torch.contiguous_format, shape=(3, CHANNELS, 13, 7)):
    return torch.randn(shape).contiguous(memory_format=layout)


def assert_same_both_ways(ours, theirs, x):
    x, wide = x.requires_grad_(), x.detach().double().requires_grad_()
    y, gradient = ours(x), torch.randn(x.shape)
    expected = theirs(wide) * (y != 0) / (1 - ours.dropout_p * ours.training)
    assert y.stride() == x.stride()
    assert_close(y, expected.float())
    found = torch.autograd.grad(y, [x, *ours.parameters()], gradient)
    for a, b in zip(found, torch.autograd.grad(expected, [wide, *theirs.parameters()], gradient.double()), strict=True):
        assert_close(a, b.float(), rtol=1e-4, atol=1e-4)


@LAYOUTS
@pytest.mark.parametrize("affine", [True, False])
def test_values_and_gradients_match_pytorch_for_the_same_mask(layout, affine):
    assert_same_both_ways(*pair(affine=affine, dropout_p=0.3), images(layout))


@LAYOUTS
def test_a_mean_of_thousands_costs_no_accuracy(layout):
    ours, theirs = pair()
    x = images(layout, (1, CHANNELS, 150, 131)) + 4000
    y = ours(x)
    # Floats near 4000 are 2.4e-4 apart, and so the mean is rounded by up to half of that.
    assert_close(y, (theirs(x.double()) * (y != 0) / 0.9).float(), rtol=1e-5, atol=3e-4)


def test_running_statistics_are_tracked_and_then_used():
    ours, theirs = pair(track_running_stats=True)
    for step in range(3):
        assert_same_both_ways(ours, theirs, images() * 3 + step)
    assert_close(ours.state_dict(), copy.deepcopy(theirs).float().state_dict())
    assert_same_both_ways(ours.eval(), theirs.eval(), images())


def test_masks_follow_the_seed_whatever_the_layout_and_threads():
    ours, x, threads = pair()[0], images(), torch.get_num_threads()

    def masks(x):
        torch.manual_seed(7)
        return torch.stack([ours(x) != 0, ours(x) != 0])

    first = masks(x)
    assert not torch.equal(*first)
    assert torch.equal(first, masks(x.contiguous(memory_format=torch.channels_last)))
    torch.set_num_threads(1 if threads > 1 else 2)
    try:
        assert torch.equal(first, masks(x))
    finally:
        torch.set_num_threads(threads)


def test_neighbours_that_share_a_random_number_are_independent():
    torch.manual_seed(0)
    layer, x = InstanceNormDropout(len(ONES), dropout_p=0.1), torch.randn(ONES.shape)
    assert_independent(*((layer(x) != 0).numpy() for _ in range(3)))


def test_nothing_or_everything_is_dropped():
    (ours, theirs), x = pair(), images()
    assert_close(ours.eval()(x), theirs(x.double()).float())
    assert_same_both_ways(*pair(dropout_p=0), x)
    y = pair(dropout_p=1)[0](x)
    assert not y.any() and not torch.autograd.grad(y.sum(), x)[0].any()


def test_it_takes_what_instance_norm_takes():
    (ours, theirs), x = pair(dropout_p=0), images()
    for view in (x[0], x[:, :, ::2], x.transpose(2, 3)):
        assert_close(ours(view), theirs(view.double()).float())
    assert ours(x[:0]).shape == x[:0].shape
    assert_close(ours(x.bfloat16()), theirs(x.bfloat16().double()).bfloat16(), rtol=2e-2, atol=2e-2)
    ours(x).relu_().sum().backward()
    assert ours.weight.grad.abs().sum() > 0


def test_it_exports_as_the_standard_layers():
    (ours, theirs), x = pair(), images()
    assert_close(torch.export.export(ours.eval(), (x,)).module()(x), theirs(x.double()).float())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: InstanceNormDropout(dropout_p=1.5), "from 0 to 1, not 1.5"),
        (lambda: InstanceNormDropout(dropout_p=float("nan")), "from 0 to 1"),
        (lambda: InstanceNormDropout(0), "positive"),
        (lambda: InstanceNormDropout(4)(torch.zeros(2, 5, 3, 4)), r"has 4 channels.*permute"),
        (lambda: InstanceNormDropout(4)(torch.zeros(2, 4)), r"takes \(batch, 4, height, width\)"),
        (lambda: InstanceNormDropout(4)(torch.zeros(2, 4, 1, 1)), "more than one pixel"),
        (lambda: InstanceNormDropout(4)(torch.zeros(2, 4, 3, 3, dtype=torch.int64)), "floating-point"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(tensmith.InputError, match=message):
        make()
