"""Operators of ONNX Runtime's own that models often carry, written as functions of standard ones."""

from functools import cache

from onnx import FunctionProto, parser

_MICROSOFT = "com.microsoft"

# The signature and the body of each.
CONTRIBUTED = {
    (_MICROSOFT, "Gelu"): "(X) => (Y) { Y = Gelu(X) }",
    (_MICROSOFT, "BiasGelu"): "(X, B) => (Y) { S = Add(X, B) Y = Gelu(S) }",
    (_MICROSOFT, "QuickGelu"): """<alpha: float = 1.702> (X) => (Y) {
        A = Constant <value_float: float = @alpha> () Alpha = CastLike(A, X)
        S = Mul(X, Alpha) G = Sigmoid(S) Y = Mul(X, G) }""",
}


@cache
def contributed_body(domain: str, op: str) -> FunctionProto:
    return parser.parse_function(f'<domain: "{domain}", opset_import: ["" : 23]> {op} {CONTRIBUTED[domain, op]}')
