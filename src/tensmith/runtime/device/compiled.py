"""Kernels that Triton compiles for a device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from tensmith.errors import UnsupportedError, quoted
from tensmith.runtime.device.kernels import LIBRARY, KernelSource, pointee, triton_in_use
from tensmith.runtime.workers import Workers

_CORE_REGISTERS, _THREAD_REGISTERS = 1 << 16, 255


class CompiledKernel:
    """For the device that is current whenever it is used."""

    def __init__(self, source: KernelSource, wide: bool) -> None:
        import triton
        import triton.language as tl
        from triton.language.extra import libdevice

        names = {"tl": tl, "libdevice": libdevice} | {name: getattr(tl, own) for name, own in LIBRARY.items()}
        self._function = triton.jit(source.function(wide, names), do_not_specialize=["piece"])
        self._options = {"num_warps": source.warps, "num_stages": source.stages, "enable_fp_fusion": True}
        self._too_large = triton.OutOfResources
        self.binary: Any = None

    def compile(self) -> Any:
        if self.binary is None:
            self.binary = self._function.warmup(0, pointee("int64"), grid=(1,), **self._options)
        return self.binary

    def with_all_registers(self) -> Any:
        """Left to itself, NVIDIA's assembler may spill a few values so that one more block fits in a core."""
        threads = 32 * self._options["num_warps"]
        self.binary, self._options["maxnreg"] = None, min(_CORE_REGISTERS // threads, _THREAD_REGISTERS)
        return self.compile()

    def load(self) -> None:
        try:
            self.compile()[1, 1, 1]  # Triton loads a kernel when it is first given a grid.
        except self._too_large as error:
            if self._options["num_stages"] == 1:
                raise UnsupportedError(f"a kernel does not fit this device: {quoted(str(error))}") from None
            self.binary, self._options["num_stages"] = None, 1  # Fetching ahead is what takes the shared memory.
            self.load()
        if self.binary.n_spills and hasattr(self.binary.metadata, "maxnreg") and "maxnreg" not in self._options:
            self.with_all_registers()
            self.load()

    def launch(self, blocks: int, piece: int, row: Any) -> None:
        self.binary[blocks, 1, 1](piece, row)


def load_all(kernels: Sequence[CompiledKernel], on_device: Callable[[], AbstractContextManager[None]]) -> None:
    """Compiles on every core, if this Triton's compiler may be used by several threads."""
    import triton

    def attempt(kernel: CompiledKernel) -> None:
        with suppress(Exception), on_device():  # Loading tries again, alone, and says what is wrong.
            kernel.compile()

    with triton_in_use, Workers() as workers:
        if hasattr(triton, "AsyncCompileMode"):
            _ = triton.runtime.driver.active  # Or each thread would build the driver's module.
            for kernel in kernels:
                workers.start(attempt, kernel)
            workers.wait()
        for kernel in kernels:
            kernel.load()
