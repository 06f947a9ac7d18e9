import inspect

import onnx
from onnxruntime.capi._pybind_state import get_all_operator_schema

from docs.contributed_operators import known_to_onnxruntime
from docs.generate_operators import PAGE, page
from tensmith.frontend.read.binding import CONTRIBUTED, READERS, full_name
from tensmith.ops.registry import OPERATORS
from tests.support import needs_new_onnx


@needs_new_onnx
def test_the_list_of_operators_is_current():
    assert PAGE.read_text("utf-8") == page(), "run `make docs`"


def test_an_operator_with_the_name_of_an_onnx_one_takes_its_attributes():
    """Otherwise a private operator has taken a name that ONNX uses, and would be given that operator's nodes."""
    for schema in onnx.defs.get_all_schemas():
        if not schema.domain and schema.name in OPERATORS and schema.name not in READERS:
            parameters = OPERATORS[schema.name].parameters
            takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
            assert takes_any or set(schema.attributes) <= {parameter.name for parameter in parameters}, schema.name


def test_a_contributed_reader_takes_the_inputs_and_attributes_of_onnx_runtimes_schema():
    assert set(CONTRIBUTED) <= {full_name(*key) for key in known_to_onnxruntime()}
    lacking = {}
    for schema in get_all_operator_schema():
        reader = CONTRIBUTED.get(full_name(schema.domain, schema.name))
        if reader and not onnx.defs.has(schema.name, schema.since_version, schema.domain):
            taken = inspect.getfullargspec(reader)
            names = [] if taken.varargs else [formal.name for formal in schema.inputs[len(taken.args) :]]
            names += [] if taken.varkw else sorted(set(schema.attributes) - set(taken.kwonlyargs))
            lacking |= {schema.name: names} if names else {}
    only_on_a_gpu = [
        "input_channel_offset",
        "input_channels",
        "state_channels_last",
        "state_length",
        "state_update_capacity",
    ]
    assert lacking == {"CausalConvWithState": only_on_a_gpu}
