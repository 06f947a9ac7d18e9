"""Writing files so that a reader sees the old content or the new, never a part."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tensmith.errors import InputError, quoted


def quoted_path(path: str | os.PathLike[str]) -> str:
    """A path, safe to print. Its end names the file, so it gets more room than other names."""
    return quoted(os.fspath(path), limit=400)


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A binary file that becomes `path` when the block ends. After any failure, `path` is as it was."""
    target = Path(os.path.realpath(path))  # write through a symbolic link, do not replace it
    partial = target.parent / f".tensmith-{secrets.token_hex(8)}.partial"
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {quoted_path(path)}: it is a folder or a device, not a file")
        with partial.open("xb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {quoted_path(path)}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()
