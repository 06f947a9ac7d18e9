import numpy as np
import pytest

from tensmith import InputError
from tensmith.runtime.program import Port
from tensmith.tools.measure.feeds import choose_shapes, given_or_made_up, make_feeds


def port(name, dtype, *shape):
    return Port(name, np.dtype(dtype), shape)


TEXT = [port(name, "int64", "batch", "sequence") for name in ("input_ids", "attention_mask", "token_type_ids")]


def test_the_seed_decides_the_values():
    ports = [port("x", "float16", 3, 5)]
    first, again, other = (make_feeds(ports, seed=seed)["x"] for seed in (1, 1, 2))
    assert first.dtype == np.float16 and (first == again).all() and (first != other).any()


def test_a_text_model_gets_ids_a_full_mask_and_one_segment():
    feeds = make_feeds(TEXT, {"input_ids": (2, 37)})
    assert {array.shape for array in feeds.values()} == {(2, 37)}
    assert feeds["input_ids"].min() >= 0 and len(np.unique(feeds["input_ids"])) > 10
    assert feeds["attention_mask"].all() and not feeds["token_type_ids"].any()


@pytest.mark.parametrize(
    ("declared", "chosen"),
    [
        (("N", 3, "?", "?"), (4, 3, 224, 224)),
        ((None, None, None, None), (4, 3, 224, 224)),
        (("N", "h", "w", 3), (4, 224, 224, 3)),
        (("batch", 12, "past_length", 64), (4, 12, 0, 64)),
        (("batch",), (4,)),
    ],
)
def test_dynamic_axes_get_usual_sizes(declared, chosen):
    assert choose_shapes([port("x", "float32", *declared)], batch=4) == {"x": chosen}


@pytest.mark.parametrize(
    ("ports", "options", "cause"),
    [
        (TEXT, {"shapes": {"ids": (1, 2)}}, 'no input "ids". It has "input_ids"'),
        (TEXT, {"shapes": {"input_ids": (3,)}}, r"expects \(batch, sequence\)"),
        (TEXT, {"shapes": {"input_ids": (10**17, 10**17)}}, "too large"),
        ([port("x", "float32", 1, 3)], {"batch": 2}, "first axis is fixed"),
        ([Port("x", None, None)], {}, "cannot make up"),
    ],
)
def test_impossible_requests_are_refused(ports, options, cause):
    with pytest.raises(InputError, match=cause):
        make_feeds(ports, **options)


def test_given_inputs_become_arrays_and_exclude_shapes():
    ports = [port("x", "float32", "n")]
    assert given_or_made_up(ports, {"x": [1, 2]})["x"].dtype == np.float32
    assert given_or_made_up(ports, {"x": np.zeros(2)})["x"].dtype == np.float64
    with pytest.raises(InputError, match="either"):
        given_or_made_up(ports, {"x": [1]}, batch=2)


@pytest.mark.parametrize(
    ("given", "message"), [([[1.5, 2]], "is float64; the model expects int64"), ([[1, 2], [3]], "is not an array")]
)
def test_given_lists_are_neither_truncated_nor_ragged(given, message):
    with pytest.raises(InputError, match=f'input "ids" {message}'):
        given_or_made_up([port("ids", "int64", "n", 2)], {"ids": given})
