"""Finding and recognising files, and writing them so that a reader never sees a part."""

import functools
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from tensmith.errors import InputError, ModelError, quoted

Stamp: TypeAlias = tuple[int, ...]  # A file's size, then what else differs once it has been written to or replaced.

HUB_SCHEME = "hf://"
PARTIAL_PATTERN = ".tensmith-*.partial"
LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the file itself; run `git lfs pull`"
# As in PNG, the high bit and the line ends show up a transfer that took the file for text.
BUILT_SIGNATURE = b"\x89TSM\r\n\x1a\n"


def quoted_path(path: str | os.PathLike[str]) -> str:
    """A path, safe to print. Its end names the file, so it gets more room than other names."""
    return quoted(os.fspath(path), limit=400)


def is_built(path: str | os.PathLike[str]) -> bool:
    """Whether the file is, or by its name is meant to be, one that `tensmith build` made."""
    if os.fspath(path).lower().endswith(".tsm"):
        return True
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(len(BUILT_SIGNATURE)) == BUILT_SIGNATURE
    return False


def stamp_of(path: Path, name: str) -> Stamp:
    """Refuses what is not a regular file, which could block a reader for ever. `name` is for the message."""
    try:
        status = path.stat()
    except FileNotFoundError:
        raise ModelError(f"{name} does not exist") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from error
    if stat.S_ISDIR(status.st_mode):
        raise ModelError(f"{name} is a folder, not a file")
    if not stat.S_ISREG(status.st_mode):
        raise ModelError(f"{name} is not a regular file")
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def partial_file(folder: Path) -> Path:
    """A new name for a file that is still being written."""
    return folder / PARTIAL_PATTERN.replace("*", os.urandom(8).hex())


if sys.platform != "win32":
    open_shared, remove_file, replace_file = functools.partial(os.open, mode=0o666), Path.unlink, Path.replace
else:
    # Windows neither deletes nor replaces a file that is mapped. It does rename one, if all who opened it agreed.
    import ctypes
    import msvcrt
    from ctypes.wintypes import DWORD, LPCWSTR, LPVOID

    _READ, _WRITE, _SHARE_ALL, _CREATE_NEW, _OPEN_EXISTING = 1 << 31, 1 << 30, 7, 1, 3
    _create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    _create_file.argtypes = LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, LPVOID
    _create_file.restype = ctypes.c_ssize_t
    _MOST_RIVALS = 16

    def open_shared(path: str | os.PathLike[str], flags: int) -> int:
        """An opener for the modes "rb" and "x+b". The file can be replaced or removed while it is open or mapped."""
        access, how = (_READ | _WRITE, _CREATE_NEW) if flags & os.O_CREAT else (_READ, _OPEN_EXISTING)
        if (handle := _create_file(os.fspath(path), access, _SHARE_ALL, None, how, 0, None)) == -1:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)

    def remove_file(path: Path) -> None:
        """Its name is free at once, and it goes when its last user closes it."""
        _delete_when_closed(path.rename(partial_file(path.parent)))

    def _delete_when_closed(path: Path) -> None:
        with suppress(OSError):
            path.chmod(stat.S_IWRITE)
            os.close(os.open(path, os.O_RDONLY | os.O_TEMPORARY))

    def replace_file(source: Path, target: Path) -> None:
        """A target that is in use is moved aside first, so for an instant there is none."""
        moved: list[Path] = []
        try:
            for _ in range(_MOST_RIVALS):  # Another writer may fill the gap, and a reader open that file.
                with suppress(PermissionError):
                    return os.replace(source, target)
                with suppress(FileNotFoundError):
                    moved.append(target.rename(partial_file(target.parent)))
            os.replace(source, target)
        except BaseException:
            if moved and not target.exists():
                moved.pop().rename(target)
            raise
        finally:
            for path in moved:
                _delete_when_closed(path)


@contextmanager
def atomic_write(path: str | os.PathLike[str], durable: bool = True) -> Iterator[BinaryIO]:
    """A binary file that becomes `path` when the block ends. After any failure, `path` is as it was.

    Unless `durable`, it does not wait for the disk, and a power cut may leave the file damaged.
    """
    target = Path(os.path.realpath(path))  # write through a symbolic link, do not replace it
    partial = partial_file(target.parent)
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {quoted_path(path)}: it is a folder or a device, not a file")
        with partial.open("xb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode & 0o777)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        replace_file(partial, target)
    except OSError as error:
        raise InputError(f"cannot write {quoted_path(path)}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            remove_file(partial)


def locate(model_path: Path, location: str) -> Path:
    """The real file behind a model's external data. Symbolic links may not lead out of the model's folder."""
    real = Path(os.path.realpath(model_path.parent / location))
    if not any(real.is_relative_to(folder) for folder in _allowed_folders(model_path)):
        raise ModelError(f"the external data {quoted_path(location)} is a link that leads outside the model's folder")
    return real


def _allowed_folders(model_path: Path) -> Iterator[Path]:
    folder = model_path.parent.resolve()
    yield folder
    yield model_path.resolve().parent
    # Hugging Face's cache links CACHE/models--OWNER--REPO/snapshots/REVISION/FILE to a store of blobs, which is
    # the repository's own or shared by the whole cache.
    for ancestor in folder.parents:
        if ancestor.name == "snapshots" and ancestor.parent.name.startswith("models--"):
            yield ancestor.parent / "blobs"
            yield ancestor.parent.parent / "blobs"
