"""The file of weights: how it is written, and how a library checks and maps it.

It has a header of 64 bytes, and then whole pages of data. Only the object that was built with it knows their layout.
"""

import hashlib
from collections.abc import Iterator

import numpy as np

from tensmith.backends.cpu.language import WORD, Pointer, Register, Variable
from tensmith.backends.cpu.library.interface import Error, Status, Text
from tensmith.backends.cpu.library.module import WORD_BYTES, Routine, routine
from tensmith.graph.arrays import Array
from tensmith.graph.dtypes import BOOL, INT32
from tensmith.runtime.memory import release_pages
from tensmith.runtime.program import ALIGNMENT

_SIGNATURE = b"\x89TSW\r\n\x1a\n"
HEADER_BYTES = ALIGNMENT
_PAGE, _STRETCH, _LANES = 4096, 1 << 25, 8


class WeightsFile:
    def __init__(self, weights: Array) -> None:
        whole = len(weights) // _PAGE * _PAGE
        self._whole, self._rest = weights[:whole], bytearray(weights[whole:].data)
        self.header, self.size, self.checksum = b"", 0, 0

    def add(self, array: Array) -> int:
        """Where among the weights it will lie."""
        self._rest += bytes(-len(self._rest) % ALIGNMENT)
        start = len(self._whole) + len(self._rest)
        self._rest += array.tobytes()
        return start

    def _stretches(self) -> Iterator[Array]:
        for start in range(0, len(self._whole), _STRETCH):
            yield (stretch := self._whole[start : start + _STRETCH])
            release_pages(stretch)
        yield np.frombuffer(self._rest, np.uint8)

    def finish(self) -> None:
        """The checksum is the sum of each page's words times an odd number of that page's own."""
        self._rest += bytes(_PAGE - len(self._rest) % _PAGE)
        digest, sums = hashlib.sha256(), []
        for stretch in self._stretches():
            digest.update(stretch.data)
            sums.append(stretch.view("<u8").reshape(-1, _PAGE // WORD_BYTES).sum(axis=1))
        pages = np.concatenate(sums)
        self.checksum = int((pages * np.arange(1, 2 * len(pages), 2, dtype=np.uint64)).sum().view(np.int64))
        self.header = (_SIGNATURE + digest.digest()).ljust(HEADER_BYTES, b"\0")
        self.size = HEADER_BYTES + len(pages) * _PAGE

    def pieces(self) -> Iterator[bytes | memoryview]:
        yield self.header
        yield from (stretch.data for stretch in self._stretches())


def _checksum(f: Routine, data: Pointer, pages: int) -> Register:
    total = Variable(f.constant(0, WORD, _LANES))
    with f.loop(0, pages) as page:
        start = data + page * (_PAGE // WORD_BYTES)
        loaded = [(start + n).load(_LANES) for n in range(0, _PAGE // WORD_BYTES, _LANES)]
        total.set(total.get() + sum(loaded[1:], loaded[0]) * (page * 2 + 1))
    return f.call(f"llvm.vector.reduce.add.v{_LANES}i64", WORD, total.get())


def _cause(f: Routine) -> Text:
    return Text(f.c("strerror", f.c(f.model.system.errno).pointer(INT32)[0]))


@routine
def _map_checked(f: Routine, file: Register, found: Register, error: Error) -> None:
    own, system, bad = f.model.weights, f.model.system, Status.BAD_WEIGHTS
    header, expected = f.local(WORD, HEADER_BYTES // WORD_BYTES), f.model.data.bytes(own.header)
    length = f.c("fread", header, 1, HEADER_BYTES, file)
    with f.when(f.c_int("ferror", file).to(BOOL)):
        error.fail(bad, "cannot be read: ", _cause(f))

    def differs(count: Register) -> Register:
        return f.c_int("memcmp", header, expected, count).to(BOOL)

    error.fail_if(differs(length.at_most(len(_SIGNATURE))), bad, "are not a file that `tensmith build --library` wrote")
    error.fail_if(differs(length), bad, "belong to another build; use those that were written with this object")
    size = system.file_size(f, file)
    error.fail_if(~size.equals(own.size), bad, "are truncated or damaged: ", size, f" bytes in place of {own.size}")
    found.pointer(WORD)[0] = address = system.map(f, file, own.size)
    error.fail_if(address.equals(0), Status.NO_MEMORY, "cannot be mapped")
    checksum = _checksum(f, (address + HEADER_BYTES).pointer(WORD), own.size // _PAGE)
    error.fail_if(~checksum.equals(own.checksum), bad, "are damaged: the checksum is wrong; copy or build them again")


@routine
def map_weights(f: Routine, path: Register, found: Register, error: Error) -> Register:
    """Leaves the address at `found` as soon as there is something to unmap."""
    error.add('the weights "', Text(path), '" ')
    file = f.c("fopen", path, f.string("rb"))
    with f.when(file.equals(0)):
        error.fail(Status.BAD_WEIGHTS, "cannot be read: ", _cause(f))
    status = _map_checked(f, file, found, error)
    f.c("fclose", file)
    with f.when(status.equals(0)):
        error.clear()
    return status
