"""Checks the device back end against ONNX's reference and PyTorch, then times it beside PyTorch."""
