import os
import tempfile

from tensmith.tools.measure.engines import NO_TELEMETRY
from tests.backends.cpu import emulation

os.environ.update(NO_TELEMETRY)

# Tests never touch the user's cache. Those of the cache turn it on; the rest must see the compiler at work.
_cache = tempfile.TemporaryDirectory(prefix="tensmith-tests-")
os.environ.update(TENSMITH_CACHE=_cache.name, TENSMITH_CACHE_MB="0")


def pytest_addoption(parser):
    parser.addoption("--emulate", metavar="CPU", help="run as if on this wider x86 processor, such as zen4")


def pytest_configure(config):
    emulation.install(config.getoption("--emulate"))
