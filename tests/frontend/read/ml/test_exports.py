"""Real exports, against both ONNX Runtime and the estimator that they came from."""

import warnings

import numpy as np
import pytest
from onnx import helper

import tensmith
from tests.support import assert_same, onnxruntime_outputs, random

skl2onnx = pytest.importorskip("skl2onnx")

from skl2onnx.common.data_types import FloatTensorType, StringTensorType  # noqa: E402
from sklearn import compose, ensemble, impute, linear_model, neighbors, preprocessing, svm  # noqa: E402
from sklearn.feature_extraction.text import TfidfVectorizer  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402

OPSETS = {"": 18, "ai.onnx.ml": 3}
X = random(150, 4)
Y = np.digitize(X[:, 0] + X[:, 1] * X[:, 2], [-0.5, 0.5])
NAMES = np.array(["low", "middle", "high"], object)[Y]
HOLES = np.where(random(150, 4, seed=1) > 1, np.nan, X)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def agree(estimator, model, x, feeds=None, **options):
    def as_array(y):
        return np.array([list(row.values()) for row in y], np.float32) if isinstance(y, list) else y

    feeds = feeds or {"X": x}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compiled = tensmith.compile(model, **options)
        outputs = list(map(as_array, compiled.run(feeds).values()))
    for actual, expected in zip(outputs, onnxruntime_outputs(model, feeds), strict=True):
        assert_same(actual, as_array(expected))
    predicted = estimator.predict(x)
    assert_same(outputs[0].reshape(predicted.shape).astype(predicted.dtype), predicted)
    if hasattr(estimator, "predict_proba"):
        assert_same(outputs[1].astype(float), estimator.predict_proba(x).astype(float), atol=1e-4)
    return compiled


@pytest.mark.parametrize(
    ("estimator", "x", "y"),
    [
        (ensemble.RandomForestClassifier(10, random_state=0), X, Y % 2),
        (ensemble.ExtraTreesRegressor(3, random_state=0), X, X[:, :2] ** 2),
        (ensemble.HistGradientBoostingClassifier(max_iter=4), HOLES, NAMES),
        (ensemble.IsolationForest(n_estimators=3, random_state=0), X, None),
        (neighbors.KNeighborsClassifier(), X, Y),
        (make_pipeline(impute.KNNImputer(), linear_model.Ridge()), np.c_[HOLES[:, 0], X[:, 1]], X[:, 2]),
        (make_pipeline(preprocessing.StandardScaler(), svm.SVC(probability=True, random_state=0)), X, Y),
    ],
    ids=["forest", "targets", "boosting", "isolation", "neighbours", "imputer", "svm"],
)
def test_estimators(estimator, x, y):
    agree(estimator, skl2onnx.to_onnx(estimator.fit(x, y), x[:1], target_opset=OPSETS), x)


def test_columns_of_numbers_and_strings_in_every_form(tmp_path):
    numbers = make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    columns = compose.make_column_transformer((numbers, [0, 1, 2, 3]), (preprocessing.OneHotEncoder(), [4]))
    estimator = make_pipeline(columns, ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0))
    feeds, kinds = {"X": HOLES, "S": NAMES[::-1, None]}, [FloatTensorType([None, 4]), StringTensorType([None, 1])]
    x = np.concatenate([HOLES.astype(object), feeds["S"]], 1)
    types = list(zip(feeds, kinds, strict=True))
    model = skl2onnx.convert_sklearn(estimator.fit(x, NAMES), initial_types=types, target_opset=OPSETS)
    compiled = agree(estimator, model, x, feeds, memory_limit="1MB")
    assert [fallback.op for fallback in compiled.fallbacks] == ["Gather", "OneHotEncoder", "Gather", "ZipMap"]
    compiled.save(tmp_path / "model.tsm")
    assert tensmith.load(tmp_path / "model.tsm").run(feeds)["output_label"].tolist() == estimator.predict(x).tolist()


def test_text():
    words = ["The", "cat", "sat,", "on", "a", "mat_2", "42"]
    texts = np.array([" ".join(np.random.default_rng(n).choice(words, 1 + n % 9)) for n in range(150)], object)
    estimator = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+"), linear_model.RidgeClassifier())
    model = skl2onnx.to_onnx(estimator.fit(texts, Y), texts[:1], target_opset=OPSETS)
    for node in (node for node in model.graph.node if node.op_type == "StringNormalizer"):
        node.attribute.append(helper.make_attribute("locale", "C"))  # ONNX Runtime's default may not be installed.
    agree(estimator, model, texts)


def test_lightgbm_with_categories_and_missing_values():
    lightgbm, tools = pytest.importorskip("lightgbm"), pytest.importorskip("onnxmltools")
    x = HOLES.copy()
    x[:, 0] = np.floor(x[:, 0] * 3 + 12)
    estimator = lightgbm.LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1, min_data_per_group=2, cat_smooth=1)
    estimator.fit(x, Y, categorical_feature=[0])
    kind = tools.convert.common.data_types.FloatTensorType([None, 4])
    model = tools.convert_lightgbm(estimator, initial_types=[("X", kind)])
    assert b"BRANCH_EQ" in model.SerializeToString()
    compiled = agree(estimator, model, x)
    first, second = (compiled(x[:2])[1] for _ in range(2))
    assert first == second and first[0] is not second[0]
