"""Measures what this machine can do at best, as the yardstick for kernels."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from tensmith.backends.cpu.isa import best_for_host
from tensmith.backends.cpu.language import Function, Variable
from tensmith.backends.cpu.objects import object_code
from tensmith.graph.dtypes import FLOAT32
from tensmith.runtime.linker import Library
from tensmith.timing import time_calls

# More independent sums than any processor's multiply-add units can have in flight, within 16 registers.
_SUMS = 12
_STEPS = 1 << 22
# Well beyond the last level of cache.
_COPY_BYTES = 1 << 27


@dataclass(frozen=True)
class Peak:
    flops_per_second: float
    bytes_per_second: float  # Read plus written, in a plain copy.


def _best_time(task: Callable[[int], object], threads: int) -> float:
    with ThreadPoolExecutor(threads) as workers:
        return min(time_calls(lambda: list(workers.map(task, range(threads))), 8))


def measure_peak(threads: int) -> Peak:
    isa, f = best_for_host(), Function(1)
    memory = f.parameters[0].pointer(FLOAT32)
    sums = [Variable((memory + n * isa.lanes).load(isa.lanes)) for n in range(_SUMS)]
    factor = memory.load(isa.lanes)
    with f.loop(0, _STEPS):
        for total in sums:
            total.set(factor.fma(factor, total.get()))
    for n, total in enumerate(sums):
        (memory + n * isa.lanes).store(total.get())
    library = Library([object_code(f.text("multiply_adds"), isa)])
    multiply_adds = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("multiply_adds"))
    zeros = np.zeros((threads, _SUMS * isa.lanes), FLOAT32)
    flops = (
        threads * 2 * _STEPS * _SUMS * isa.lanes / _best_time(lambda n: multiply_adds(zeros[n].ctypes.data), threads)
    )

    source = np.ones((threads, _COPY_BYTES // threads), np.uint8)
    copy = source.copy()
    return Peak(flops, 2 * source.nbytes / _best_time(lambda n: np.copyto(copy[n], source[n]), threads))
