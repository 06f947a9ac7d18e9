import errno
import os

import pytest

from tensmith import InputError
from tensmith.files import atomic_write, open_shared, remove_file
from tensmith.runtime.memory import SMALLEST_MAPPED, contents_of


def test_the_file_changes_only_when_complete(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"old")
    path.chmod(0o400)
    mode = path.stat().st_mode
    with atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert path.stat().st_mode == mode
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize(
    ("failure", "raised"), [(OSError(errno.ENOSPC, "No space"), InputError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, failure, raised):
    path = tmp_path / "out"
    path.write_bytes(b"old")
    with pytest.raises(raised), atomic_write(path) as file:
        file.write(b"part")
        raise failure
    assert path.read_bytes() == b"old"
    assert os.listdir(tmp_path) == ["out"]


def test_an_impossible_target_is_a_short_error(tmp_path):
    for target, cause in ((tmp_path, "folder"), (tmp_path / "no" / "out", "No such file")):
        with pytest.raises(InputError, match=f"cannot write.*{cause}"), atomic_write(target):
            pass


def mapped(path):
    with open(path, "rb", opener=open_shared) as file:
        return contents_of(file)


def test_a_file_that_is_mapped_can_be_replaced_and_removed(tmp_path):
    path, maps = tmp_path / "模型", []
    for byte in range(3):
        with atomic_write(path) as file:
            file.write(bytes([byte]) * SMALLEST_MAPPED)
        maps.append(mapped(path))
    remove_file(path)
    assert not path.exists() and [set(each[::999]) for each in maps] == [{0}, {1}, {2}]
    maps.clear()
    assert os.listdir(tmp_path) == []


def test_a_file_that_is_in_use_stays_if_the_new_one_cannot_take_its_place(tmp_path, monkeypatch):
    def refuse(source, target):
        raise PermissionError(errno.EACCES, "Access denied")

    (path := tmp_path / "out").write_bytes(b"old")
    monkeypatch.setattr("os.replace", refuse)
    with pytest.raises(InputError, match="Access denied"), atomic_write(path) as file:
        file.write(b"new")
    assert path.read_bytes() == b"old" and os.listdir(tmp_path) == ["out"]
