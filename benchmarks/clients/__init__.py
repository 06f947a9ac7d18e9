"""Programs written for ONNX Runtime, run unedited."""
