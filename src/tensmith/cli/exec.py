"""`tensmith exec`."""

import os
import runpy
import sys
from importlib.util import find_spec
from typing import Annotated

import typer

from tensmith.cli import options as o
from tensmith.errors import InputError, quoted

# Everything after the script is the script's, --help included.
SETTINGS = {"allow_interspersed_args": False}


def execute(
    target: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGUMENTS]...", help="Passed on.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    precision: o.Precision = "fp32",
    arithmetic: o.Arithmetic = "fast",
) -> None:
    """Run a Python program, unedited, with Tensmith in the place of onnxruntime."""
    from tensmith.compat import onnxruntime
    from tensmith.files import quoted_path
    from tensmith.options import Options

    Options.of(precision=precision, arithmetic=arithmetic)  # Refuses them before the program starts.
    onnxruntime.InferenceSession._usual_arithmetic = arithmetic
    onnxruntime.InferenceSession._usual_precision = precision
    onnxruntime.install()
    sys.argv = [target, *(arguments or ())]
    if not sys.flags.safe_path:  # The first entry is the launcher's folder, where Python would put the program's.
        sys.path[0] = os.getcwd() if module else os.path.dirname(os.path.realpath(target))
    if module and not (target.replace(".", "_").isidentifier() and find_spec(target.partition(".")[0] or "_")):
        raise InputError(f"there is no module named {quoted(target)}")
    if not module and not os.path.exists(target):
        raise InputError(f"the script {quoted_path(target)} does not exist; to run a module, put -m before it")
    try:
        if module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except Exception as error:
        # The program's own failure: report it as Python would, without the launcher's frames.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
