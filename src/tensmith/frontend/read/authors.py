"""Which tool probably wrote a node that cannot be read, and what its user can do."""

import re

from tensmith.errors import quoted
from tensmith.frontend.read.binding import full_name

_STANDARD = "export the model with standard ONNX operators only"
_FOR_THE_CPU = "use the file that it was made from, or one made for the CPU"

# A pattern for the operator's full name, the tool, and the way out. The first that matches counts.
_TOOLS = (
    (
        r"com\.microsoft\.(\w*BeamSearch|GreedySearch|Sampling|NGramRepeatBlock|BifurcationDetector)",
        "ONNX Runtime's convert_generation",
        "compile the encoder and the decoder that went into it, and run the search in your own code",
    ),
    (
        r"com\.microsoft\.(EPContext|Snpe)",
        "an execution provider of ONNX Runtime, which stored its own compiled code",
        "use the file that it was made from",
    ),
    (
        r"com\.microsoft\.(\w*Paged|Varlen)\w*",
        "onnxruntime_genai's builder, for serving on a GPU",
        "build it with -e cpu",
    ),
    (r"com\.microsoft\.(Packed\w*Attention|Re\w*Padding)", "ONNX Runtime's convert_to_packing_mode", _FOR_THE_CPU),
    (r"com\.microsoft\.(\w*Grad|\w*Dropout|\w*Optimizer)", "ONNX Runtime's training tools", "export it for inference"),
    (
        r"com\.microsoft\.(extensions\..*)|ai\.onnx\.contrib\..*",
        "onnxruntime-extensions",
        "do those steps outside the model",
    ),
    (
        r"com\.microsoft\.(Q[A-Z]\w*|\w*Quantize\w*|\w*Integer\w*|\w*Q4)",
        "ONNX Runtime's quantizer",
        "use the float model",
    ),
    (r"com\.ms\.internal\..*", "ONNX Runtime, which saved it for an accelerator", "use the file that it was made from"),
    (r"com\.microsoft\..*", "ONNX Runtime's optimizers or its model builder", _FOR_THE_CPU),
    (r"(org\.pytorch|aten|prim|pkg\.torch|pkg\.onnxscript)\b.*|ATen", "PyTorch's exporter", _STANDARD),
    (r"(trt|tensorrt)\..*|.*_TRT|TRT_\w*", "an exporter for TensorRT", "export it without plugins"),
    (r"mm(cv|deploy)\..*", "MMDeploy", _STANDARD),
    (r"(org\.openvinotoolkit|com\.intel)\b.*", "OpenVINO's tools", _STANDARD),
    (r"(com\.amd|com\.vai)\b.*", "AMD's Quark or Vitis AI", "use the float model"),
    (r"(qonnx|finn|onnx\.brevitas)\b.*", "Brevitas or QONNX", "export it with QuantizeLinear and DequantizeLinear"),
    (r"ai\.onnx\.converters\.tensorflow\..*", "tf2onnx", _STANDARD),
)


def advice(domain: str, op: str, producer: str) -> str:
    """The rest of a sentence about the operator."""
    name = full_name(str(domain), str(op))[:200]
    tool, way_out = next((row[1:] for row in _TOOLS if re.fullmatch(row[0], name)), ("", _STANDARD))
    origin = f"written by {tool}" if tool else "a custom operator"
    stated = f" (the file's producer is {quoted(producer)})" if producer else ""
    return f"probably {origin}{stated}: {way_out}"
