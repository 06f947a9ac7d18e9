"""A small language model with a cache, a tied table, and the large constant channels that real ones have."""

from functools import partial

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import tensmith
from tests.support import onnxruntime_outputs, parse, random
from tests.tools.compress.models import answer, weight

WORDS, WIDTH = 600, 64


def decoder():
    text = f"""g (int64[n, t] input_ids, int64[n, total] attention_mask, int64[n, t] position_ids,
                  float[n, past, {WIDTH}] past_0) => (float[n, t, {WORDS}] logits, float[n, total, {WIDTH}] present_0)
        <int64[1] one = {{1}}, float zero = {{0}}> {{
        e = Gather(table, input_ids)  p = Gather(places, position_ids)  x = Add(e, p)
        [key] k = MatMul(x, wk)  present_0 = Concat<axis=1>(past_0, k)  kt = Transpose<perm=[0,2,1]>(present_0)
        m0 = Cast<to=1>(attention_mask)  m1 = Log(m0)  m = Unsqueeze(m1, one)
        s0 = MatMul(x, kt)  s1 = Add(s0, m)  s = Softmax(s1)  a = MatMul(s, present_0)  r0 = Add(x, a)
        r = LayerNormalization(r0, gain, offset)
        [up] u0 = MatMul(r, w1)  u = Tanh(u0)  [down] d = MatMul(u, w2)  z0 = Add(d, r0)
        z = LayerNormalization(z0, ones, offset)  back = Transpose(table)  [head] logits = MatMul(z, back) }}"""
    gain, offset = np.ones(WIDTH, np.float32), np.zeros(WIDTH, np.float32)
    gain[5], offset[[9, 40]] = 60, 150
    table, w1 = random(WORDS, WIDTH) / 4, weight(WIDTH, 512) / gain[:, None]
    table[:, [9, 40]], w1[[9, 40]] = table[:, [9, 40]] / 100 + 0.3, w1[[9, 40]] / 150
    weights = {"table": table, "places": random(64, WIDTH, seed=1) / 8, "wk": weight(WIDTH, WIDTH), "w1": w1}
    return parse(text, **weights, w2=weight(512, WIDTH), gain=gain, offset=offset, ones=np.ones_like(gain))


def texts(count, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(WORDS, size=length).tolist() for length in generator.integers(20, 60, count)]


def feeds_for(ids):
    ids = np.array([ids])
    places, past = np.arange(ids.size)[None], np.zeros((1, 0, WIDTH), np.float32)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": places, "past_0": past}


def divergence(model, sequences, run=answer):
    logits = [np.hstack([run(m, feeds_for(ids)) for ids in sequences]).astype(float) for m in (decoder(), model)]
    p, q = (y - np.logaddexp.reduce(y, -1, keepdims=True) for y in logits)
    return (np.exp(p) * (p - q)).sum(-1).mean()


def quantize(*arguments, **options):
    result = tensmith.quantize(decoder(), *arguments, seconds=0, **options)
    onnx.checker.check_model(result.model, full_check=True)
    return result


@pytest.mark.parametrize(("mode", "data"), [("dynamic", None), ("dynamic", texts(16)), ("static", texts(16))])
def test_int8_holds_beside_large_constant_channels(mode, data):
    result = quantize(mode, data)
    assert divergence(result.model, texts(3, seed=1)) < 0.005
    assert decoder().ByteSize() / result.model.ByteSize() > 3
    assert "float32" not in {row.precision for row in result.report.layers}


def test_the_guard_goes_by_the_divergence_of_the_next_token():
    data = texts(16)
    free, held = quantize("weights", data, bits=4), quantize("weights", data, bits=4, max_divergence=0.004)
    assert (free.report.budget.max_error, free.report.budget.max_divergence) == (None, 0.2)
    measured = divergence(free.model, data[1::4], lambda *given: onnxruntime_outputs(*given)[0])
    assert free.report.accuracy.divergence == pytest.approx(measured, rel=0.01)
    assert held.report.accuracy.divergence <= 0.004 < measured and "went back to float32" in held.report.notes[-1]


def test_four_bits_in_onnxruntimes_operators_and_eight_where_there_is_room():
    in_blocks = partial(quantize, "weights", bits=4, aim="onnxruntime")
    plain, fitted = in_blocks().model, in_blocks(texts(64), max_divergence=9).model
    roomy = in_blocks(texts(64), max_divergence=9, max_size=fitted.ByteSize() + 42_000)
    assert fitted.ByteSize() < roomy.model.ByteSize() <= fitted.ByteSize() + 42_000
    assert {"int4 weights", "int8 weights"} == {row.precision for row in roomy.report.layers}
    losses = [divergence(model, texts(4, seed=1)) for model in (plain, fitted, roomy.model)]
    assert losses[0] * 0.6 > losses[1] > losses[2]
    operators = [node.op_type for node in roomy.model.graph.node]
    assert [operators.count(op) for op in ("MatMulNBits", "GatherBlockQuantized", "DequantizeLinear")] == [4, 2, 0]
    feeds = feeds_for(texts(1)[0])
    ours = tensmith.compile(roomy.model, strict=True, arithmetic="plain").run(feeds)["logits"]
    assert divergence(roomy.model, texts(1), lambda m, _: ours if m is roomy.model else answer(m, feeds)) < losses[1]
    with pytest.raises(tensmith.InputError, match="even with 4 bits"):
        quantize("weights", bits=4, max_size="10kB")


def test_texts_go_through_a_tokenizer(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({f"wörd{n}": n for n in range(WORDS)}, "wörd0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    lines = [" ".join(f"wörd{n}" for n in ids) for ids in texts(4)]
    (path := tmp_path / "lines.txt").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig", newline="")
    expected = quantize("weights", texts(4)).model
    assert quantize("weights", str(path), tokenizer=tmp_path).model == expected
    assert quantize("weights", lines, tokenizer=tokenizer).model == expected
    with pytest.raises(tensmith.InputError, match="give a tokenizer"):
        quantize("weights", path)
    path.write_text(lines[0], encoding="utf-16")
    with pytest.raises(tensmith.InputError, match="not UTF-8"):
        quantize("weights", path, tokenizer=tokenizer)
