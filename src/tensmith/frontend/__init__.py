"""ONNX in and out. The stages after it know nothing of protobuf or opsets."""
