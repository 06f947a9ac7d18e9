"""Loads object code into this process."""

from collections.abc import Iterable

import llvmlite.binding as llvm

from tensmith.errors import UnsupportedError


class Library:
    """The code stays loaded for as long as this object lives."""

    def __init__(self, objects: Iterable[bytes]) -> None:
        try:
            llvm.check_jit_execution()  # LLVM's loader ignores a refusal, and the first call would crash.
        except OSError as error:
            raise UnsupportedError(
                "this system does not let the process make memory executable; allow that, as for any JIT compiler"
            ) from error
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        address: int = self._engine.get_function_address(name)
        assert address, name
        return address
