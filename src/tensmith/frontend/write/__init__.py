"""Graphs back to ONNX, in the opset of the model that they came from."""
