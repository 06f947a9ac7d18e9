"""The `tensmith` command: its subcommands, and how errors become messages and exit codes."""

import io
import sys
import traceback
from typing import Annotated, NoReturn

import typer

from tensmith import __version__
from tensmith.cli import options
from tensmith.cli.bench import bench
from tensmith.cli.build import build
from tensmith.cli.compress import fit, prune, quantize
from tensmith.cli.demo import demo
from tensmith.cli.exec import SETTINGS, execute
from tensmith.cli.inspect import inspect
from tensmith.cli.optimize import optimize
from tensmith.cli.output import BAD_INPUT, FAILED_CHECK, INTERNAL_ERROR, plain
from tensmith.cli.profile import profile
from tensmith.cli.run import run
from tensmith.cli.verify import verify
from tensmith.errors import CheckError, TensmithError

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)
for command in (demo, run, bench, profile, verify, inspect, optimize, quantize, prune, fit, build):
    app.command(command.__name__, help=command.__doc__)(options.with_shared_flags(command))
app.command("exec", context_settings=SETTINGS)(execute)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    debug: options.Debug = False,
) -> None:
    """Compile neural networks to native kernels, run them and measure them."""
    if version or context.invoked_subcommand is None:
        typer.echo(f"tensmith {__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: list[str] | None = None) -> NoReturn:
    session = options.Session()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe on Windows has a narrow code page.
    try:
        status = app(arguments, prog_name="tensmith", standalone_mode=False, obj=session)
    except Exception as error:
        message, status = _explain(error)
        if session.debug:
            traceback.print_exc()
        print("error:", "\n".join(plain(line, limit=2000) for line in message.splitlines()), file=sys.stderr)
    sys.exit(status or 0)


def _explain(error: Exception) -> tuple[str, int]:
    if isinstance(error, TensmithError):
        return str(error), FAILED_CHECK if isinstance(error, CheckError) else BAD_INPUT
    if isinstance(error, MemoryError):
        return "out of memory; try a smaller input", BAD_INPUT
    if isinstance(error, OSError):
        return str(error), BAD_INPUT
    if hasattr(error, "format_message"):  # a usage error, whose class typer does not export
        return f"{error.format_message()} (see --help)", BAD_INPUT
    cause = " ".join(str(error).split())[:300]
    return f"a fault in Tensmith ({type(error).__name__}: {cause})\nrun with --debug for a traceback", INTERNAL_ERROR
