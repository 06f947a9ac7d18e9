"""Reads `ai.onnx.ml`, and the contributed operators that scikit-learn's exporter writes."""

from tensmith.frontend.read.ml import features, linear, text, trees  # noqa: F401  (they fill the tables of readers)
