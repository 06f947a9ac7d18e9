import onnx

from docs.generate_operators import PAGE, page
from tensmith.frontend.read.binding import READERS
from tensmith.ops.registry import OPERATORS


def test_the_list_of_operators_is_current():
    assert PAGE.read_text() == page(), "run `make docs`"


def test_an_operator_with_the_name_of_an_onnx_one_takes_its_attributes():
    """Otherwise a private operator has taken a name that ONNX uses, and would be given that operator's nodes."""
    for schema in onnx.defs.get_all_schemas():
        if not schema.domain and schema.name in OPERATORS and schema.name not in READERS:
            parameters = OPERATORS[schema.name].parameters
            takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
            assert takes_any or set(schema.attributes) <= {parameter.name for parameter in parameters}, schema.name
