import itertools
import sys
import warnings

import numpy as np
import pytest
from onnx import TensorProto, helper

import tensmith
from tensmith.runtime.numpy_ops.matching import Pattern
from tests.frontend.read.ml.nodes import node, side_by_side
from tests.support import calls_made, check, onnxruntime_outputs, random

TEXTS = [
    "The quick_brown fox, 42 times!",
    "",
    " ",
    "Ünïcode çà ΣΊΣΥΦΟΣ 日本語 ǅ İß ᾳ",
    "ab\nabc\n",
    "a\vb\tc;;d",
    "aab.b",
]
PATTERNS = [
    *(r"[a-zA-Z0-9_]+", r"\b\w\w+\b", r"\S+", r"a|ab|abc", r"\pL+", r"\p{Lu}\P{Lu}", r"[[:alpha:][:punct:]]{2,3}"),
    *(
        r"(?i)the|FOX|ς+",
        r"t(?i)IMES",
        r"^\w+|\w+$",
        r"(?m)^a.*$",
        r"(?s)b.a",
        r"\Qb.b\E",
        r"[^\W\d]+?",
        r"\x{65e5}|\101",
    ),
    *(r"(?P<n>a+)*b\z", r"\Bi.", r"[]a-]+", r"x{,2}|\d{2}", r"(?i)\W+", r"[a-z][a-c]", r"a*"),
]


def strings(*texts):
    return np.array(texts, object)


def compare(nodes, *inputs, ml=3, opset=21, **constants):
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Nothing here is left to onnx.reference.
        model = side_by_side(nodes, {"x": inputs[0]}, ml, opset, **constants)
        return check(model, *({"x": x} for x in inputs), strict=False)


def tokenizer(mark=0, mincharnum=1, **attributes):
    return node("Tokenizer", mark=mark, mincharnum=mincharnum, pad_value="#", **attributes)


def test_tokens_are_the_longest_matches_in_the_syntax_of_re2():
    nodes = [tokenizer(least - 1, least, tokenexp=pattern) for pattern in PATTERNS[:-1] for least in (1, 2)]
    compare(nodes, strings(*TEXTS), strings("", " "))


def test_tokens_between_separators_and_of_single_characters():
    nodes = [tokenizer(separators=each) for each in ([""], [" "], [";|;;", r"\s+"], [r"\b[a-z]\b", r"\."])]
    nodes += [tokenizer(1, 3, separators=[" ", "_"]), tokenizer(1, tokenexp=".")]
    compare(nodes, strings(*TEXTS[:6]).reshape(3, 2))


def test_whole_matches():
    texts = [
        *TEXTS,
        "ab",
        "abc",
        "aab",
        "aab\n",
        "42",
        "٤٢",
        "FoX",
        "Σσς",
        "b.b",
        "b\na",
        "]-a",
        "x{,2}",
        "日",
        "A",
        "É",
    ]
    compare([node("RegexFullMatch", pattern=pattern) for pattern in PATTERNS], strings(*texts))


@pytest.mark.parametrize(
    "pattern", ["(a", "a)", "[a", "a**", "*", r"(a)\1", "(?=a)", "a{2,1}", r"\p{Klingon}", "[b-a]", "\\"]
)
def test_a_bad_pattern_is_refused_at_once(pattern):
    with pytest.raises(tensmith.ModelError, match="the pattern"):
        tensmith.compile(side_by_side([tokenizer(tokenexp=pattern)], {"x": strings("")}))


def test_no_pattern_takes_more_than_linear_time():
    short, long = (calls_made(Pattern("(a|aa)+b").found_in, "a" * length, 1) for length in (500, 2000))
    assert long < 5 * short


def test_case_and_stop_words():
    # ONNX Runtime asks the C library, and only Linux's knows the cases of rare letters such as "ǅ".
    locale = {"win32": "en-US", "darwin": "en_US.UTF-8"}.get(sys.platform, "C.UTF-8")
    texts = [text for text in TEXTS if sys.platform == "linux" or text.isascii()]
    nodes = [
        node("StringNormalizer", case_change_action=action, is_case_sensitive=flag, stopwords=stop, locale=locale)
        for action, flag, stop in itertools.product(["NONE", "LOWER", "UPPER"], [0, 1], [None, ["the", "É"]])
    ]
    compare(nodes, strings(*texts, "The", "the", "é"), strings("the"))


def test_splitting_and_joining():
    nodes = [node("StringSplit", outputs=2, delimiter=d, maxsplit=n) for d in (None, ";", "b.") for n in (None, 1)]
    compare(
        [*nodes, node("StringConcat", "x", "end")], strings([" a b  c ", ""], ["a;;b;", "aab.b"]), end=strings("é", "")
    )


@pytest.mark.parametrize("is_text", [False, True])
def test_counts_of_n_grams(is_text):
    def spelled(numbers):
        return np.array(numbers).astype(str).astype(object) if is_text else np.array(numbers)

    pool = {f"pool_{'strings' if is_text else 'int64s'}": spelled([0, 2, 0, 1, 1, 1, 2, 0, 0, 1, 2, 1, 1, 1]).tolist()}
    pool |= {"ngram_counts": [0, 2, 8], "ngram_indexes": [3, 0, 6, 1, 2, 5, 4]}
    nodes = [
        node(
            "TfIdfVectorizer",
            mode=mode,
            min_gram_length=low,
            max_gram_length=high,
            max_skip_count=skip,
            weights=w,
            **pool,
        )
        for mode, w in [("TF", None), ("IDF", None), ("IDF", random(7).tolist()), ("TFIDF", random(7).tolist())]
        for low, high, skip in [(1, 1, 2), (1, 3, 0), (2, 3, 2), (3, 3, 50)]
    ]
    words = random(5, 23, dtype=np.int64) % 4
    compare(nodes, spelled(words), spelled(words * 0 + 3))
    compare(nodes, spelled(words[0]), spelled(words[0, :1]))


@pytest.mark.parametrize(
    "x", [strings(*TEXTS, "abcd"), random(3, 2), random(3, dtype=np.int64)], ids=["text", "4", "8"]
)
def test_hashes(x):
    compare([node("MurmurHash3"), node("MurmurHash3", seed=7, positive=0)], x)


def test_encoding_strings():
    names, x = ["b", "é", ""], strings(["é", "other"], ["", "b"])
    mapper = node("CategoryMapper", cats_strings=names, cats_int64s=[5, 1, 0], default_string="?")
    nodes = [mapper, node("OneHotEncoder", cats_strings=names), node("ArrayFeatureExtractor", "x", "i")]
    nodes += [node("LabelEncoder", keys_strings=names, values_floats=[0.5, 1.0, 2.0])]
    nodes += [node("LabelEncoder", keys_tensor=strings(*names), values_strings=list("xyz"), default_string="?")]
    compare(nodes, x, ml=4, i=[1, 1, 0])
    for given in (x, np.array([2, 5, -1, 0])):
        compare([mapper, node("LabelEncoder", classes_strings=names)], given, ml=1)
    with pytest.raises(tensmith.InputError, match='"other" is not one of its categories'):
        compare([node("OneHotEncoder", cats_strings=names, zeros=0)], x)


def test_arranging_strings():
    x = np.arange(12).astype(str).astype(object).reshape(3, 1, 4)
    nodes = [node("Reshape", "x", "shape"), node("Flatten", axis=-1), node("Squeeze"), node("Unsqueeze", "x", "ends")]
    nodes += [node("Transpose", perm=[2, 0, 1]), node("Concat", "x", "x", axis=-2), node("Gather", "x", "ends", axis=2)]
    nodes += [node("Split", axis=2, num_outputs=2, outputs=2), node("Split", "x", "sizes", outputs=2), node("Identity")]
    nodes += [
        node("Slice", "x", "starts", "stops", "ends", "steps"),
        node("Expand", "x", "wide"),
        node("Shape", start=1),
    ]
    nodes += [node("Tile", "x", "times"), node("Size"), node("Equal", "x", "five"), node("Where", "mask", "x", "five")]
    constants = {
        "shape": [0, -1],
        "ends": [0, -1],
        "sizes": [1, 2],
        "starts": [-9, 1],
        "stops": [-9, 99],
        "steps": [-1, 2],
    }
    constants |= {"wide": [2, 1], "times": [1, 2, 2], "five": strings("5"), "mask": [True, False, True, True]}
    compare(nodes, x, **constants)
    older = [node("Squeeze", axes=[1]), node("Unsqueeze", axes=[0]), node("Slice", starts=[1], ends=[9])]
    compare([*older, node("Split", split=[3, 1], axis=2, outputs=2), node("Split", outputs=3)], x, opset=9)


def test_casting_strings():
    for x in (np.float32([1, 0.1, 1e20, np.nan, -np.inf, 1234567.9, 1e-5]), np.array([2**62, -3]), np.array([True])):
        compare([node("Cast", to=TensorProto.STRING)], x)
    compare([node("Cast", to=TensorProto.FLOAT)], strings("1.5", "-INF", "NaN", "1e-3"))
    compare([node("Cast", to=TensorProto.INT64), node("CastLike", "x", "like")], strings("-2", str(2**62 + 1)), like=1)


@pytest.mark.parametrize(
    ("op", "attributes", "given", "element"),
    [
        ("DictVectorizer", {"string_vocabulary": ["a", "é", "c"]}, {"é": 2.5, "z": 1.0}, TensorProto.FLOAT),
        ("DictVectorizer", {"int64_vocabulary": [5, 3]}, {3: 2.5}, TensorProto.FLOAT),
        *(
            ("CastMap", {"cast_to": to, "map_form": form, "max_map": 4}, {3: 2.5, 1: -1.0, 7: 0.0}, TensorProto.FLOAT)
            for to, form in itertools.product(["TO_FLOAT", "TO_INT64", "TO_STRING"], ["DENSE", "SPARSE"])
        ),
    ],
)
def test_maps_as_inputs(op, attributes, given, element):
    model = side_by_side([node(op, **attributes)], {})
    key = TensorProto.STRING if isinstance(next(iter(given)), str) else TensorProto.INT64
    kind = helper.make_map_type_proto(key, helper.make_tensor_type_proto(element, []))
    model.graph.input.append(helper.make_value_info("x", kind))
    with pytest.raises(tensmith.InputError, match="it takes one dict"):
        check(model, {"x": given}, strict=False)([1, 2])


def test_scores_as_maps():
    model = side_by_side([node("ZipMap", classlabels_int64s=[7, 5, 6])], {"x": random(1, 3)})
    compiled = tensmith.compile(model)
    for x in (random(1, 3), random(9, 3)):
        assert compiled(x) == onnxruntime_outputs(model, {"x": x})[0]
