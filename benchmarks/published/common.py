"""What the builders share."""

from pathlib import Path

import onnx

TEXT = "The quick brown fox jumps over the lazy dog while the farmer counts his sheep in the valley. " * 12


def eight_bits(source: Path | str, signed: bool, path: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    # Given a path, the quantizer would write a second model beside it.
    kind = QuantType.QInt8 if signed else QuantType.QUInt8
    quantize_dynamic(onnx.load(source), path, weight_type=kind, per_channel=True)


def four_bits(source: Path | str) -> onnx.ModelProto:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    return quantizer.model.model
