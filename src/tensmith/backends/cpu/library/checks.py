"""Checks the caller's tensors before any kernel runs, as `runtime/feeds.py` does for Python."""

from tensmith.backends.cpu.language import WORD, Register, Variable
from tensmith.backends.cpu.library.description import Declared
from tensmith.backends.cpu.library.interface import MOST_RANK, TYPES, Error, Status, Tensor, Text
from tensmith.backends.cpu.library.module import Routine, routine
from tensmith.backends.cpu.library.state import Frame, declared, times
from tensmith.graph.dtypes import BOOL
from tensmith.runtime.table import MOST_BYTES

_BAD = Status.BAD_INPUT


@routine
def elements(f: Routine, x: Tensor, first: Register, end: Register) -> Register:
    """Along those axes."""
    count = Variable(f.word(1))
    with f.loop(first, end) as axis:
        count.set(times(count.get(), x.shape[axis]))
    return count.get()


def _type_name(f: Routine, code: Register) -> Text:
    is_listed = (code >= 0) & (code <= max(TYPES.values()))
    return Text(f.word(f.model.type_names).pointer(WORD)[is_listed.choose(code, 0)])


@routine
def check_memory(f: Routine, x: Tensor, port: Declared, too_small: Register, error: Error) -> None:
    size, label = times(elements(f, x, f.word(0), x.rank), port.itemsize), Text(port.label)
    with f.when(x.bytes.binary("icmp ult", size, BOOL)):
        error.add(label, " has shape ", x, ", which takes ", size, " bytes, but its `bytes` is ", x.bytes)
        f.give(too_small)
    error.fail_if((x.data % port.itemsize).to(BOOL), _BAD, "the data of ", label, " is not aligned to its elements")


@routine
def check_input(f: Routine, x: Tensor, port: Declared, needs_data: Register, error: Error) -> None:
    label = Text(port.label)
    error.fail_if(x.type.equals(0), _BAD, label, " is missing: its `type` is 0")
    with f.when(~x.type.equals(port.type)):
        error.fail(_BAD, label, " is ", _type_name(f, x.type), "; the model expects ", _type_name(f, port.type))
    expected = "; the model expects ", Text(port.expected)
    error.fail_if((x.rank < 0) | (x.rank > MOST_RANK), _BAD, label, " has rank ", x.rank, *expected)
    fits, extent = Variable(x.rank.equals(port.rank)), Variable(port.itemsize)
    with f.loop(0, x.rank) as axis:
        size, fixed = x.shape[axis], port.shape[axis]
        fits.set(fits.get() & (size >= 0) & ((fixed < 0) | size.equals(fixed)))
        extent.set(times(extent.get(), size.at_least(1)))  # An empty tensor has strides too.
    error.fail_if(~fits.get(), _BAD, label, " has shape ", x, *expected)
    error.fail_if(extent.get() > MOST_BYTES, _BAD, label, " has shape ", x, ", which is too large for any memory")
    with f.when(x.data.equals(0)):
        x.bytes = 0
        error.fail_if(needs_data.to(BOOL) & (elements(f, x, f.word(0), x.rank) > 0), _BAD, label, " has no data")
        f.give(Status.OK)
    f.check(check_memory(f, x, port, f.word(_BAD), error))


@routine
def check_apart(f: Routine, frame: Frame, error: Error) -> None:
    """Kernels write outputs while they still read inputs."""
    with f.loop(f.model.inputs, f.model.inputs + f.model.outputs) as n:
        y = frame.tensors[n]
        with f.when(y.data.to(BOOL) & y.bytes.to(BOOL)), f.loop(0, n) as earlier:
            x = frame.tensors[earlier]
            starts_in = [(a.data - b.data).binary("icmp ult", b.bytes, BOOL) for a, b in ((x, y), (y, x))]
            with f.when(x.data.to(BOOL) & x.bytes.to(BOOL) & (starts_in[0] | starts_in[1])):
                error.fail(_BAD, Text(declared(f, n).label), " shares memory with ", Text(declared(f, earlier).label))
