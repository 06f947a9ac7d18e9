"""Builds libraries, and calls them as a C program does."""

import ctypes
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from tensmith.cli.main import main

needs_cc = pytest.mark.skipif(
    sys.platform == "win32" or not shutil.which("cc"), reason="linking a library takes a C compiler called cc"
)
OK, BAD_INPUT, BAD_WEIGHTS, BAD_PROCESSOR, NO_MEMORY, TOO_SMALL, UNSUPPORTED = range(7)
_folders = tempfile.TemporaryDirectory(prefix="tensmith-libraries-")


def build(proto, *options, name="model"):
    """The folder."""
    folder = Path(tempfile.mkdtemp(dir=_folders.name))
    onnx.save(proto, source := folder / f"{name}.onnx")
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["build", str(source), "--library", str(folder), *options])
    return folder


def cc(folder, *arguments, compiler="cc"):
    result = subprocess.run([compiler, *arguments, "-lpthread", "-lm"], cwd=folder, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
        ("type", ctypes.c_int64),
        ("rank", ctypes.c_int64),
        ("shape", ctypes.c_int64 * 8),
    )

    @staticmethod
    def of(array):
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        return Tensor(array.ctypes.data, array.nbytes, code, array.ndim, array.shape)

    @property
    def sizes(self):
        return tuple(self.shape[: self.rank])

    def taken(self):
        """As an array. It frees what the library has allocated."""
        raw = ctypes.string_at(self.data, self.bytes)
        ctypes.CDLL(None).free(ctypes.c_void_p(self.data))
        return np.frombuffer(raw, onnx.helper.tensor_dtype_to_np_dtype(self.type)).reshape(self.sizes)


class Port(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), *Tensor._fields_[2:], ("carried", ctypes.c_int64))


class Failed(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def fails(status, message):
    return pytest.raises(Failed, match=message, check=lambda error: error.status == status)


class Library:
    def __init__(self, proto, *options):
        self.folder = build(proto, *options)
        cc(self.folder, "-shared", "model.o", "-o", "model.so")
        self.c = ctypes.CDLL(str(self.folder / "model.so"))
        self.inputs, self.outputs = (list(self._ports(role)) for role in ("model_inputs", "model_outputs"))

    def _ports(self, symbol):
        ports = ctypes.pointer(Port.in_dll(self.c, symbol))
        for place in range(10_000):
            if ports[place].name is None:
                return
            yield ports[place]

    def call(self, function, *arguments):
        message = ctypes.create_string_buffer(b"stale", 1024)
        if status := getattr(self.c, f"model_{function}")(*arguments, message):
            raise Failed(status, message.value.decode())
        assert not message.value

    def load(self, threads=2, weights="model.weights"):
        self.call("load", bytes(self.folder / weights), threads, ctypes.byref(made := ctypes.c_void_p()))
        return Handle(self, made)


class Handle:
    def __init__(self, library, address):
        self.library, self.address = library, address

    def __del__(self):
        self.library.c.model_free(self.address)

    def stream(self):
        self.library.call("stream", self.address, ctypes.byref(made := ctypes.c_void_p()))
        return Handle(self.library, made)

    def call(self, function, feeds, out=None):
        """Both map names to arrays or to `Tensor`s. It gives the outputs' structures that were filled in."""
        library, given = self.library, (feeds, out or {})
        arrays = [{n: x if isinstance(x, Tensor) else np.asarray(x, order="C") for n, x in d.items()} for d in given]
        inputs, outputs = (
            (Tensor * len(ports))(*(_tensor(each.get(port.name.decode(), Tensor())) for port in ports))
            for ports, each in zip((library.inputs, library.outputs), arrays, strict=True)
        )
        before = bytes(outputs)
        try:
            library.call(function, self.address, inputs, outputs)
        except Failed:
            assert bytes(outputs) == before
            raise
        return {port.name.decode(): y for port, y in zip(library.outputs, outputs, strict=True) if y.type}

    def run(self, feeds):
        return {name: y.taken() for name, y in self.call("run", feeds).items()}

    def shapes(self, feeds):
        return {name: y.sizes for name, y in self.call("shapes", feeds).items()}


def _tensor(x):
    return x if isinstance(x, Tensor) else Tensor.of(x)


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, y in actual.items():
        assert (y.dtype, y.shape, y.tobytes()) == (expected[name].dtype, expected[name].shape, expected[name].tobytes())
