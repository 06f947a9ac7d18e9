"""Compiled programs on disk, by the hash of all that went into them. No trouble with the cache is ever an error.

An entry is written whole and then renamed, and is checked when it is read, so it takes no locks.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
import time
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import platformdirs

from tensmith.errors import InputError, TensmithError, quoted
from tensmith.files import PARTIAL_PATTERN, atomic_write
from tensmith.runtime.container import contents_of, decoded, encoded
from tensmith.runtime.system import host_features, usable_cores

DEFAULT_MEGABYTES = 2000
# Each write lists the folder, which must stay quick.
MOST_ENTRIES = 1000
# A partial file this old has lost its writer.
_ABANDONED_SECONDS = 600
_CHUNK = 1 << 22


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


def file_digest(path: Path) -> bytes:
    """Every byte is read every time, since times of change can lie. The cores share a large file."""

    def chunk(start: int) -> bytes:
        with path.open("rb") as file:
            file.seek(start)
            return hashlib.sha256(file.read(_CHUNK)).digest()

    starts = range(0, path.stat().st_size, _CHUNK)
    if len(starts) < 2:
        return chunk(0)
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(min(usable_cores(), 8)) as workers:
        return hashlib.sha256(b"".join(workers.map(chunk, starts))).digest()


def _path(key: str) -> Path:
    return cache_folder() / "programs" / f"{key}.entry"


def fetch(key: str) -> Any:
    """What was stored under the key, or None."""
    with suppress(OSError, TensmithError), _path(key).open("rb") as file:
        # An entry is machine code, so one that another user could have put there is not run.
        if hasattr(os, "geteuid") and os.fstat(file.fileno()).st_uid not in (0, os.geteuid()):
            return None
        stored_key, contents = decoded(contents_of(file), "an entry")
        with suppress(OSError):
            os.utime(_path(key))
        return contents if stored_key == key else None
    return None


def store(key: str, contents: Any) -> None:
    with suppress(OSError, TensmithError):
        pieces, path = list(encoded((key, contents))), _path(key)
        size = sum(map(len, pieces))
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if size <= min(capacity(), shutil.disk_usage(path.parent).free // 2):
            with atomic_write(path, durable=False) as file:
                file.writelines(pieces)
        _evict(path.parent)


def _evict(folder: Path) -> None:
    """Keeps the entries that were used last. A process that has one mapped does not notice it go."""
    entries = []
    for path in (*folder.glob("*.entry"), *folder.glob(PARTIAL_PATTERN)):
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
                path.unlink()
