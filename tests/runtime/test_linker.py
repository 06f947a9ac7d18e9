import sys

import pytest

import tensmith
from tests.runtime.models import dense, python

_FORBIDDING = """import ctypes, sys, tensmith
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if not ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (PR_SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0))):
    try:
        tensmith.load(sys.argv[1])([[0.0] * 7])
    except tensmith.UnsupportedError as error:
        print(error)
else:
    print("cannot forbid")"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process give up executable memory")
def test_a_system_that_forbids_executable_memory_is_an_error(tmp_path):
    tensmith.compile(dense()).save(tmp_path / "m.tsm")
    if (said := python(_FORBIDDING, tmp_path / "m.tsm")) == "cannot forbid":
        pytest.skip("it takes Linux 6.3")
    assert "make memory executable" in said
