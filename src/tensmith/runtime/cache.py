"""Compiled programs on disk, by the hash of all that went into them. No trouble with the cache is ever an error.

An entry is written whole and then renamed, and is checked when it is read, so it takes no locks. Packed
weights and copies of sources are entries of bare bytes, which every process that needs them maps.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import platformdirs

from tensmith.errors import InputError, TensmithError, quoted
from tensmith.files import PARTIAL_PATTERN, atomic_write, open_shared, remove_file, replace_file
from tensmith.graph.arrays import Array
from tensmith.runtime.container import checksum_of, decoded, encoded
from tensmith.runtime.memory import SMALLEST_MAPPED, aligned_bytes, contents_of, same_bytes
from tensmith.runtime.program import Program
from tensmith.runtime.spool import Spool
from tensmith.runtime.system import host_features, release_llvm_pages

DEFAULT_MEGABYTES = 2000
# Each write lists the folder, which must stay quick.
MOST_ENTRIES = 1000
# A partial file this old has lost its writer.
_ABANDONED_SECONDS = 600


def cache_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("TENSMITH_CACHE") or platformdirs.user_cache_dir("tensmith")))


def capacity() -> int:
    """In bytes. Zero turns the cache off."""
    text = os.environ.get("TENSMITH_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise InputError(f"TENSMITH_CACHE_MB must be a whole number of megabytes, not {quoted(text)}")
    return int(text) * 10**6


@cache
def _compiler() -> tuple[object, ...]:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for file in sorted(package.rglob("*.py")) or sorted(package.rglob("*.pyc")):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    # Importing onnx to ask for its version would take longer than all the rest of a hit.
    onnx = find_spec("onnx")
    installed = os.stat(onnx.origin).st_mtime_ns if onnx and onnx.origin else None
    return digest.digest(), llvmlite.__version__, np.__version__, installed


def key_of(*parts: object) -> str:
    """The parts count by their `repr`. The compiler and the processor are in every key."""
    machine = sys.platform, llvm.get_host_cpu_name(), sorted(host_features())
    return hashlib.sha256(ascii((_compiler(), machine, parts)).encode()).hexdigest()


def _folder() -> Path:
    return cache_folder() / "programs"


def _path(key: str) -> Path:
    return _folder() / f"{key}.entry"


def fetch_array(key: str) -> Array | None:
    """The bytes of an entry, unchecked."""
    with suppress(OSError), open(_path(key), "rb", opener=open_shared) as file:
        # An entry is machine code, so one that another user could have put there is not run.
        if not hasattr(os, "geteuid") or os.fstat(file.fileno()).st_uid in (0, os.geteuid()):
            with suppress(OSError):
                os.utime(_path(key))
            return contents_of(file)
    return None


def fetch(key: str) -> Any:
    """What was stored under the key, or None."""
    with suppress(TensmithError):
        if (data := fetch_array(key)) is not None:
            stored_key, contents = decoded(data, "an entry")
            return contents if stored_key == key else None
    return None


def _has_room(size: int) -> bool:
    return size <= min(capacity(), shutil.disk_usage(_folder()).free // 2)


def store(key: str, contents: Any) -> None:
    with suppress(OSError, TensmithError):
        pieces = list(encoded((key, contents)))
        _folder().mkdir(0o700, parents=True, exist_ok=True)
        if _has_room(sum(map(len, pieces))):
            with atomic_write(_path(key), durable=False) as file:
                file.writelines(pieces)
        _evict()


def has_keys_like(prefix: str) -> bool:
    with suppress(OSError):
        return any(name.startswith(prefix) for name in os.listdir(_folder()))
    return False


def spool(key: str | None = None) -> Spool:
    """For an array that becomes the entry `key`, if it is large enough to be mapped."""

    def keep(file: Path, ours: Array) -> Array:
        assert key
        # Processes that start together each compile the model. All but the first give up their copy.
        if (theirs := fetch_array(key)) is not None and len(theirs) == len(ours) and same_bytes(theirs, ours):
            return theirs
        with suppress(OSError):
            if _has_room(len(ours)):
                replace_file(file, _path(key))
                _evict()
        return ours

    return Spool(_folder() if capacity() else None, keep if key else None)


def weights_key(key: str) -> str:
    return f"{key}-weights"


def store_program(key: str, program: Program) -> None:
    """Its weights were packed into `spool(weights_key(key))`."""
    if len(weights := program.weights) < SMALLEST_MAPPED:
        store(key, (program, None))
    else:
        store(key, (replace(program, weights=aligned_bytes(0)), (len(weights), checksum_of(weights))))


def fetch_program(key: str) -> Program | None:
    program: Program | None
    program, expected = fetch(key) or (None, None)
    if program is None or expected is None:
        return program
    release_llvm_pages()
    weights = fetch_array(weights_key(key))
    intact = weights is not None and (len(weights), checksum_of(weights)) == expected
    return replace(program, weights=weights) if intact and weights is not None else None


def _evict() -> None:
    """Keeps the entries that were used last. A process that has one mapped does not notice it go."""
    entries = []
    for path in (*_folder().glob("*.entry"), *_folder().glob(PARTIAL_PATTERN)):
        with suppress(OSError):
            status = path.stat()
            if path.suffix == ".entry":
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif status.st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink()
    room = capacity()
    for place, (_, size, path) in enumerate(sorted(entries, reverse=True)):
        room -= size
        if room < 0 or place >= MOST_ENTRIES:
            with suppress(OSError):
                remove_file(path)
