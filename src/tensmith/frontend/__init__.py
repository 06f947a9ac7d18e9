"""ONNX in and out. Only here are protobuf and opsets known."""
