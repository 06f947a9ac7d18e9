"""From a model to a better ONNX model, checked against the first."""
