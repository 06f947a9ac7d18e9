"""Operators of ONNX Runtime's own that models often carry, written as functions of standard ones."""

from functools import cache

from onnx import FunctionProto, parser

_MICROSOFT = "com.microsoft"


def _plus_optional(result: str, x: str, addend: str) -> str:
    """Whether an input was given is known when the function is inlined, so this leaves no branch behind."""
    return f"""
        has_{addend} = OptionalHasElement({addend})
        {result} = If(has_{addend}) <
            then_branch = given () => (sum) {{ sum = Add({x}, {addend}) }},
            else_branch = absent () => (same) {{ same = Identity({x}) }}>"""


_SKIP = f"skipped = Add(x, skip) {_plus_optional('total', 'skipped', 'bias')}"

# The signature and the body of each.
CONTRIBUTED = {
    (_MICROSOFT, "Gelu"): "(x) => (y) { y = Gelu(x) }",
    (_MICROSOFT, "BiasGelu"): "(x, bias) => (y) { total = Add(x, bias) y = Gelu(total) }",
    (_MICROSOFT, "FastGelu"): f"""(x, bias) => (y) {{
        {_plus_optional("total", "x", "bias")}
        y = Gelu <approximate = "tanh"> (total) }}""",
    (_MICROSOFT, "QuickGelu"): """<alpha: float = 1.702> (x) => (y) {
        number = Constant <value_float: float = @alpha> ()
        slope = CastLike(number, x)
        scaled = Mul(x, slope)
        gate = Sigmoid(scaled)
        y = Mul(x, gate) }""",
    (_MICROSOFT, "SkipLayerNormalization"): f"""<epsilon: float = 1e-12>
        (x, skip, gamma, beta, bias) => (y, mean, inverse_deviation, total) {{
        {_SKIP}
        y, mean, inverse_deviation = LayerNormalization <epsilon: float = @epsilon> (total, gamma, beta) }}""",
    (_MICROSOFT, "SkipSimplifiedLayerNormalization"): f"""<epsilon: float = 1e-12>
        (x, skip, gamma, bias) => (y, mean, inverse_deviation, total) {{
        {_SKIP}
        y = RMSNormalization <epsilon: float = @epsilon> (total, gamma) }}""",
    ("", "SimplifiedLayerNormalization"): """<axis: int = -1, epsilon: float = 1e-5> (x, scale) => (y) {
        y = RMSNormalization <axis: int = @axis, epsilon: float = @epsilon> (x, scale) }""",
}


@cache
def contributed_body(domain: str, op: str) -> FunctionProto:
    return parser.parse_function(f'<domain: "{domain}", opset_import: ["" : 23]> {op} {CONTRIBUTED[domain, op]}')
