"""How fast threads can read memory, which is what limits a decoder's step."""

import ctypes
from functools import reduce
from operator import add

import numpy as np

from tensmith.backends.cpu.isa import best_for_host
from tensmith.backends.cpu.language import Function, Variable
from tensmith.backends.cpu.objects import object_code
from tensmith.backends.cpu.peak import _best_time
from tensmith.graph.dtypes import FLOAT32
from tensmith.runtime.linker import Library

BYTES = 1 << 30  # Far beyond the last level of cache.
# One run of addresses keeps too few reads in flight, and the best number depends on the processor.
STREAMS = (2, 4, 8, 12)
LINE = 16  # Floats in a cache line.


def rate_of_streams(data: np.ndarray, streams: int) -> float:
    """Each thread sums a row of `data`, which holds ones."""
    isa, f = best_for_host(), Function(2)
    # An odd number of lines apart, so that the streams fall into different sets of the caches.
    length = (data.shape[1] // streams // LINE - 1 | 1) * LINE
    memory, result = (parameter.pointer(FLOAT32) for parameter in f.parameters)
    sums = [Variable(f.constant(0, FLOAT32, isa.lanes)) for _ in range(streams)]
    with f.loop(0, length, LINE) as at:
        for n, total in enumerate(sums):
            line = [(memory + at + (n * length + part)).load(isa.lanes) for part in range(0, LINE, isa.lanes)]
            total.set(total.get() + reduce(add, line))
    for n, total in enumerate(sums):
        (result + n * isa.lanes).store(total.get())
    library = Library([object_code(f.text("read"), isa)])
    read = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library.address("read"))
    results = np.zeros((len(data), streams * isa.lanes), FLOAT32)
    seconds = _best_time(lambda n: read(data[n].ctypes.data, results[n].ctypes.data), len(data))
    return float(results.sum(dtype=float)) * data.itemsize / seconds  # The sums count what was really read.


def memory_rate(threads: int, size: int = BYTES) -> float:
    """In bytes a second, at best."""
    row = size // threads // (4 * LINE) * LINE
    data = np.ones(threads * row + LINE, FLOAT32)
    aligned = data[-data.ctypes.data // 4 % LINE :][: threads * row].reshape(threads, row)
    return max(rate_of_streams(aligned, streams) for streams in STREAMS)
