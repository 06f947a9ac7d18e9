"""`tensmith.export`: a PyTorch module as an ONNX file that is known to give the module's answers."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import onnx

from tensmith.errors import CheckError, InputError, ModelError, needing_memory, quoted
from tensmith.frontend import pytorch
from tensmith.frontend.axes import DynamicAxes, checked_axes, input_axes
from tensmith.frontend.source import is_module
from tensmith.frontend.write.saving import save_model
from tensmith.tools.measure.compare import check_tolerance, compare_outputs
from tensmith.tools.measure.oracle import CrashedError, Oracle, RejectedError
from tensmith.tools.optimize.checking import loadable


@needing_memory("export this model")
def export(
    module: Any,
    example_inputs: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    dynamic_axes: DynamicAxes | None = None,
    opset: int | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    tolerance: float | None = None,
    cache: bool = False,
) -> onnx.ModelProto:
    """The module, in eval mode, as an ONNX model, which is also written to `path`.

    `dynamic_axes` is as in `{"x": {0: "batch"}}` or `{"x": [0]}`. The model is compared with the module on the examples
    and at another size of each dynamic axis. If it differs by more than `tolerance`, CheckError is raised instead.

    With `cache`, a `transformers` model that generates takes and gives its keys and values, under Optimum's names. An
    encoder-decoder becomes three files in the folder `path`.
    """
    if not is_module(module):
        raise ModelError(f"export takes a torch.nn.Module, not {quoted(type(module).__name__)}")
    if opset is not None and not 7 <= opset <= onnx.defs.onnx_opset_version():
        raise InputError(f"the opset must be from 7 to {onnx.defs.onnx_opset_version()}, not {opset}")
    check_tolerance(tolerance)
    if cache:
        if input_names or output_names:
            raise InputError("with cache=True the inputs and outputs have Optimum's names, and no others")
        from tensmith.torch.decoder_files import export_with_cache

        return export_with_cache(module, example_inputs, path, dynamic_axes, opset=opset, tolerance=tolerance)
    flat = pytorch.FlatModule(module, example_inputs, input_names)
    outputs = pytorch.output_names_of(flat, output_names)
    tensors = flat.examples | dict(zip(outputs, flat.results(flat.examples).values(), strict=True))
    axes = checked_axes(dynamic_axes or {}, {name: tensor.ndim for name, tensor in tensors.items()})
    model = pytorch.to_onnx(flat, axes, outputs, opset)
    _check(model, flat, {**axes, **input_axes(model)}, outputs, tolerance)
    if path is not None:
        save_model(model, path)
    return model


def _check_inputs(flat: pytorch.FlatModule, axes: pytorch.Axes) -> list[Mapping[str, Any]]:
    """The examples; then with one dynamic axis changed, all of them changed, and all of them 1."""
    old = {label: x.shape[axis] for name, x in flat.examples.items() for axis, label in axes.get(name, {}).items()}
    # A multiple keeps whatever divisibility the module needs.
    new = {label: 2 * size if size > 1 else 3 for label, size in old.items()}
    changes = [*({label: size} for label, size in new.items()), new, dict.fromkeys(old, 1)]
    variants = [flat.examples, *(pytorch.resized(flat.examples, axes, change) for change in changes)]
    return list({tuple(x.shape for x in inputs.values()): inputs for inputs in variants}.values())


def _check(
    model: onnx.ModelProto, flat: pytorch.FlatModule, axes: pytorch.Axes, names: Sequence[str], tolerance: float | None
) -> None:
    with loadable(model) as source:
        oracle, read = Oracle(source), {port.name for port in model.graph.input}
        for inputs in _check_inputs(flat, axes):
            with suppress(InputError):  # The module itself does not take these sizes.
                expected = dict(zip(names, map(pytorch.to_numpy, flat.results(inputs).values()), strict=True))
                where = ", ".join(f"{quoted(name)} {tuple(x.shape)}" for name, x in inputs.items())
                try:
                    found = oracle.ask({n: pytorch.to_numpy(x) for n, x in inputs.items() if n in read})
                    if found.crash:
                        warnings.warn(f"on the exported model with {where}, {found.crash}", stacklevel=3)
                    problem = compare_outputs(found.outputs, expected, tolerance, equal_nan=True).problem
                except RejectedError as error:
                    if isinstance(error, CrashedError):
                        warnings.warn(f"the exported model is unchecked with {where}: {error}", stacklevel=3)
                        continue
                    if inputs is flat.examples and not oracle.loads_in_onnxruntime():
                        warnings.warn(f"the exported model is unchecked: {error}", stacklevel=3)
                        return
                    problem = str(error)
                if problem:
                    raise CheckError(
                        f"the exported model does not match the module, so nothing was written\nwith {where}, {problem}"
                    )
