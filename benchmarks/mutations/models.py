"""The small valid models that are mutated, and the mutations."""

import random
from functools import cache

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

# Each graph, and the shapes of its float weights.
_GRAPHS = [
    (
        """(float[n, 3, 6, 6] x) => (float[n, 4] y) {
        c = Conv<pads=[1, 1, 1, 1], strides=[2, 2], dilations=[1, 1], group=1>(x, w, b) r = Relu(c)
        p = MaxPool<kernel_shape=[2, 2], strides=[1, 1], pads=[0, 0, 0, 0], ceil_mode=0>(r)
        g = GlobalAveragePool(p) y = Flatten<axis=1>(g) }""",
        {"w": (4, 3, 3, 3), "b": (4,)},
    ),
    (
        """(float[n, 5] x) => (float[n, 3] y) {
        h = Gemm<transB=1, alpha=0.5>(x, w, b) m = LayerNormalization<axis=-1>(h, b, b) y = Softmax<axis=1>(m) }""",
        {"w": (3, 5), "b": (3,)},
    ),
    (
        """(int64[n, t] rows) => (float[n, 4] y) <int64[1] axes = {1}> {
        e = Gather<axis=0>(table, rows) y = ReduceSum<keepdims=0>(e, axes) }""",
        {"table": (7, 4)},
    ),
    (
        """(float[n, 6] x) => (float[a, b, c] y)
        <int64[1] from = {1}, int64[1] to = {5}, int64[1] axis = {1}, int64[1] step = {1}, int64[3] s = {0, 2, -1}> {
        p = Slice(x, from, to, axis, step) r = Reshape(p, s) t = Transpose<perm=[0, 2, 1]>(r)
        y = Concat<axis=2>(t, r) }""",
        {},
    ),
    (
        """(float[1, 2, 3, 3] x) => (float[1, 2, h, w] y)
        <int64[8] pads = {0, 0, 1, 0, 0, 0, 0, 1}, float[4] scales = {1, 1, 2, 2}> {
        p = Pad<mode="reflect">(x, pads) y = Resize<mode="nearest">(p, , scales) }""",
        {},
    ),
    (
        """(float[n, 4] x) => (float[a, b] y, int64[n] i) <int64[2] parts = {1, 3}, int64[2] times = {2, 1}> {
        a, b = Split<axis=1>(x, parts) s = Shape(b) e = Expand(a, s) y = Tile(e, times)
        i = ArgMax<axis=1, keepdims=0>(x) }""",
        {},
    ),
    (
        """(float[3] x, bool c) => (float[3] y) {
        y = If(c) <then_branch = yes () => (float[3] a) { a = Neg(x) },
                   else_branch = no () => (float[3] b) { b = Add(x, w) }> }""",
        {"w": (3,)},
    ),
    # Both its count and its condition end this loop: one that a mutation made endless would be a valid model.
    (
        """(float[2] x) => (float[2] y, float[k, 2] all) <int64 count = {3}, bool go = {1}, int64 stop = {4}> {
        y, all = Loop(count, go, x) <body = turn (int64 i, bool c, float[2] v) => (bool d, float[2] u, float[2] s) {
        d = Less(i, stop) u = Add(v, x) s = Identity(u) }> }""",
        {},
    ),
    (
        """(float[n, 4] x) => (int64[2, k] where, float[n, 2] top) <float zero = {0}, int64[1] two = {2}> {
        g = Greater(x, zero) where = NonZero(g) top, places = TopK<axis=-1>(x, two) }""",
        {},
    ),
    (
        """(float[2, 3] x) => (float[2, 3] y) <int64[1, 2] at = {2, 0}, float scale = {0.1}, uint8 zero = {128}> {
        q = QuantizeLinear(x, scale, zero) d = DequantizeLinear(q, scale, zero)
        y = ScatterElements<axis=1>(d, at, w) }""",
        {"w": (1, 2)},
    ),
    (
        """(int64[n] x) => (float[k] y) <int64 start = {0}, int64 end = {6}, int64 step = {2}, int64[1] one = {1}> {
        r = Range(start, end, step) c = ConstantOfShape<value = int64[1] {3}>(one) d = Div(x, c)
        m = Concat<axis=0>(d, r) y = Cast<to=1>(m) }""",
        {},
    ),
    (
        """(float[1, 2, 4] x) => (float[1, 2, k] y) {
        t = ConvTranspose<strides=[2], pads=[0, 1], output_padding=[1]>(x, w)
        y = AveragePool<kernel_shape=[2], count_include_pad=1>(t) }""",
        {"w": (2, 2, 3)},
    ),
    (
        """(float[t, 2] x) => (float[2] y, float[2, t] all) {
        y, all = Scan(w, x) <num_scan_inputs=1, scan_input_axes=[0], scan_input_directions=[1], scan_output_axes=[1],
        body = turn (float[2] h, float[2] row) => (float[2] k, float[2] s) { k = Add(h, row) s = Neg(k) }> }""",
        {"w": (2,)},
    ),
    (
        """(float[1, n, 4] x, float[1, 2, n] scores) => (int64[k, 3] kept, float[a, b, c] y)
        <int64[1] most = {3}, float[1] overlap = {0.5}, float[1] least = {-1}, bool[2] wanted = {1, 0}> {
        kept = NonMaxSuppression<center_point_box=1>(x, scores, most, overlap, least)
        y = Compress<axis=1>(scores, wanted) }""",
        {},
    ),
    (
        """(float[n, 2, 5, 5] x) => (float[1, 2, 2, 3] y, float[1, 2, 2, 2] z)
        <float[1, 4] boxes = {0, 1, 3, 4}, int64[1] images = {0}, float[1, 5] regions = {0, 0, 1, 3, 4}> {
        y = RoiAlign<output_height=2, output_width=3, sampling_ratio=0, spatial_scale=1.0>(x, boxes, images)
        z = MaxRoiPool<pooled_shape=[2, 2], spatial_scale=1.0>(x, regions) }""",
        {},
    ),
    (
        """(float[n, 12, 1] x) => (float[n, a, b, 2] y, float[n, c, 2] z) <int64 step = {2}, int64 length = {6}> {
        y = STFT<onesided=1>(x, step, w) z = DFT<axis=1, inverse=0, onesided=0>(x, length) }""",
        {"w": (4,)},
    ),
    (
        """(float[t, 2, 3] x) => (float[t, 1, 2, 2] y) <int32[2] lengths = {2, 1}> {
        y = GRU<hidden_size=2, direction="reverse", linear_before_reset=1>(x, w, r, , lengths) }""",
        {"w": (1, 6, 3), "r": (1, 6, 2)},
    ),
    (
        """(float[n, t, 4] x) => (float[n, t, 4] y) {
        a = com.microsoft.Attention<num_heads=2, unidirectional=1, qkv_hidden_sizes=[4, 4, 4]>(x, w, b)
        s = com.microsoft.SkipLayerNormalization<epsilon=0.001>(a, x, g, g) y = com.microsoft.BiasGelu(s, g) }""",
        {"w": (4, 12), "b": (12,), "g": (4,)},
    ),
    (
        """(float[n, 2, 4, 4] x) => (uint8[n, 2, 2, 2] y) <float scale = {0.1}, uint8 zero = {128}> {
        c = com.microsoft.FusedConv<activation="Clip", activation_params=[0.0, 6.0], pads=[0, 0, 0, 0]>(x, w)
        q = QuantizeLinear(c, scale, zero) s = com.microsoft.QLinearAdd(q, scale, zero, q, scale, zero, scale, zero)
        y = com.microsoft.QLinearAveragePool<kernel_shape=[2, 2], channels_last=0>(s, scale, zero, scale, zero) }""",
        {"w": (2, 2, 2, 2)},
    ),
    (
        """(float[n, 3] x) => (int64[n] y, float[n, 3] scores) {
        s = ai.onnx.ml.Scaler<offset=[1.0, 0.0, 2.0], scale=[0.5]>(x)
        y, scores = ai.onnx.ml.TreeEnsembleClassifier<classlabels_int64s=[4, 5, 7], post_transform="SOFTMAX",
        nodes_treeids=[0, 0, 0, 1], nodes_nodeids=[0, 1, 2, 0], nodes_featureids=[2, 0, 0, 0],
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF", "LEAF"], nodes_values=[0.5, 0.0, 0.0, 0.0],
        nodes_truenodeids=[1, 0, 0, 0], nodes_falsenodeids=[2, 0, 0, 0], base_values=[0.0, 0.5, 1.0],
        class_treeids=[0, 0, 1], class_nodeids=[1, 2, 0], class_ids=[0, 2, 1], class_weights=[1.0, 2.0, 0.5]>(s) }""",
        {},
    ),
    (
        """(float[n, 2] x) => (float[n] y, float[n, 2] scores) {
        label, scores = ai.onnx.ml.SVMClassifier<classlabels_ints=[0, 1], vectors_per_class=[1, 1], kernel_type="RBF",
        kernel_params=[0.5, 0.0, 3.0], support_vectors=[0.0, 1.0, 2.0, 3.0], coefficients=[1.0, -1.0], rho=[0.5],
        prob_a=[-1.0], prob_b=[0.5]>(x)
        y = ai.onnx.ml.LabelEncoder<keys_int64s=[0, 1], values_floats=[3.0, 4.0], default_float=1.0>(label) }""",
        {},
    ),
]
_OPSETS = '["": 17, "com.microsoft": 1, "ai.onnx.ml": 3]'

_NUMBERS = (0, 1, -1, 2, -2, 3, 5, 7, 64, 1000, -1000, 2**31 - 1, -(2**31), 2**32, 2**40, 2**62, 2**63 - 1, -(2**63))
_FLOATS = (0.0, -1.0, 0.3, 3.0, 1e-30, 1e9, 1e30, float("inf"), float("nan"))
_NAMES = ("", "x", "y", "w", "nowhere", '"; ret void <b>{0}%s\n\x1b[2J', "名字")


@cache
def originals() -> list[bytes]:
    models = []
    for text, weights in _GRAPHS:
        model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {_OPSETS}> g {text}")
        arrays = {name: np.random.default_rng(0).standard_normal(shape, np.float32) for name, shape in weights.items()}
        model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
        models.append(model.SerializeToString())
    return models


def mutant(seed: int) -> bytes:
    """A quarter have damaged bytes. The rest parse, and have one or two wrong fields."""
    chance = random.Random(seed)
    data = chance.choice(originals())
    if chance.random() < 0.25:
        start = chance.randrange(len(data))
        removed, added = chance.choice([(1, 1), (1, 1), (1, 1), (4, 4), (1, 0), (0, 1), (len(data), 0)])
        return data[:start] + chance.randbytes(added) + data[start + removed :]
    model = onnx.ModelProto.FromString(data)
    for _ in range(1 if b"Loop" in data else chance.choice((1, 1, 2))):
        inner = [a.g for node in model.graph.node for a in node.attribute if a.HasField("g")]
        graph = chance.choice([model.graph, model.graph, *inner])
        chance.choice([_node, _node, _attribute, _attribute, _tensor, _tensor, _port])(chance, graph)
    if chance.random() < 0.05:
        model.opset_import[0].version = chance.randrange(-1, 30)
    return model.SerializeToString()


@cache
def _operators() -> list[str]:
    return sorted(s.name for s in onnx.defs.get_all_schemas() if not s.domain and s.name not in ("Loop", "Scan"))


def _node(chance: random.Random, graph: onnx.GraphProto) -> None:
    if not graph.node:
        return
    node = chance.choice(graph.node)
    names = [*_NAMES, *(name for each in graph.node for name in (*each.input, *each.output))]
    side = chance.choice((node.input, node.input, node.output))
    match chance.randrange(7):
        case 0 | 1:
            node.op_type = chance.choice(_operators())
            del node.attribute[: chance.choice((0, 99))]
        case 2 | 3 if side:
            side[chance.randrange(len(side))] = chance.choice(names)
        case 4 if side:
            del side[chance.randrange(len(side))]
        case 5:
            side.append(chance.choice(names))
        case _:
            graph.node.remove(node)


def _attribute(chance: random.Random, graph: onnx.GraphProto) -> None:
    if not (places := [(node, attribute) for node in graph.node for attribute in node.attribute]):
        return
    node, attribute = chance.choice(places)
    if chance.random() < 0.1:
        node.attribute.remove(attribute)
    elif attribute.type == AttributeProto.INTS and chance.random() < 0.9:
        _list(chance, attribute.ints)
    elif attribute.type == AttributeProto.FLOATS and chance.random() < 0.9:
        _list(chance, attribute.floats, _FLOATS)
    else:
        alike = {AttributeProto.INT: _NUMBERS, AttributeProto.FLOAT: _FLOATS, AttributeProto.STRING: _NAMES}
        choices = alike.get(attribute.type) if chance.random() < 0.8 else None
        attribute.CopyFrom(helper.make_attribute(attribute.name, chance.choice(choices or (1, 0.5, "a", [1], [0.5]))))


def _list(chance: random.Random, numbers, choices=_NUMBERS) -> None:
    if numbers and chance.random() < 0.8:
        numbers[chance.randrange(len(numbers))] = chance.choice(choices)
    elif numbers and chance.random() < 0.5:
        del numbers[-1]
    else:
        numbers.append(chance.choice(choices))


def _tensor(chance: random.Random, graph: onnx.GraphProto) -> None:
    if not graph.initializer:
        return
    tensor, draw = chance.choice(graph.initializer), chance.random()
    if draw < 0.1:
        tensor.data_type = chance.randrange(30)
    elif draw < 0.2:
        _list(chance, tensor.dims)
    elif tensor.int64_data:
        _list(chance, tensor.int64_data)
    elif tensor.float_data:
        _list(chance, tensor.float_data, _FLOATS)
    else:
        shape = list(tensor.dims)
        _list(chance, shape, (0, 1, 2, 5))
        tensor.CopyFrom(numpy_helper.from_array(np.ones(np.clip(shape, 0, 9).astype(int), np.float32), tensor.name))


def _port(chance: random.Random, graph: onnx.GraphProto) -> None:
    port = chance.choice([*graph.input, *graph.input, *graph.output])
    kind = port.type.tensor_type
    match chance.randrange(7):
        case 0 | 1:
            kind.elem_type = chance.randrange(30)
        case 2 | 3 if kind.shape.dim:
            chance.choice(kind.shape.dim).dim_value = chance.choice(_NUMBERS)
        case 4:
            kind.shape.dim.add(dim_param=chance.choice(_NAMES))
        case 5:
            port.name = chance.choice(_NAMES)
        case _:
            kind.ClearField("shape")
