"""A digest of all that decides what a PyTorch module computes: its weights, its settings and the code it can reach.

It follows objects as they are in memory, so a patched function counts like an edited file. From a function it goes to
the globals that it names, and from a class or a Python module to the attributes that any function on the way names.
The user's own code is held to more than an installed package: if it may read a file or the clock, there is no digest.
"""

import copyreg
import dis
import hashlib
import logging
import os
import random
import site
import sys
import sysconfig
import threading
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property
from importlib.util import resolve_name
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from tensmith.runtime.workers import Workers

_CHUNK = 1 << 22
_WRITTEN_IN_PYTHON = 1 << 9  # Among the flags of a class.
# A module that leads to more objects than this, such as a data set, is quicker to export again.
_MOST_OBJECTS = 500_000
_ATOMS = {type(None), type(...), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size}
_WITHOUT_STATE = (logging.Logger, type(threading.Lock()), type(threading.RLock()))


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The parts of the standard library whose results depend on their arguments alone.
_PURE = _names(
    "abc bisect builtins cmath collections contextlib copy dataclasses enum fractions functools heapq inspect "
    "itertools logging math numbers operator re string types typing warnings"
)
# Names by which code gets at what is not followed.
_OUTSIDE = _names(
    "open eval exec globals __import__ load loadtxt genfromtxt fromfile from_file memmap from_pretrained read_text "
    "read_bytes read_csv read imread exists random default_rng initial_seed get_num_threads f_globals f_locals f_back"
)
_BY_COMPUTED_NAME = _names("getattr hasattr vars dir __dict__ attrgetter methodcaller getmembers")
_CONSTRUCTORS = _names("__init__ __new__ __post_init__")
# They have done their work when the export starts, or have no part in it.
_NOT_RUN = _names("__init_subclass__ __class_getitem__ __repr__ __str__ __dir__ __del__")
_NOT_STATE = _names(
    "__dict__ __weakref__ __doc__ __module__ __annotations__ __slotnames__ __dataclass_fields__ __dataclass_params__ "
    "__orig_bases__ __parameters__ __firstlineno__ __static_attributes__ _abc_impl __builtins__ __spec__ __loader__ "
    "__cached__ __file__ __path__ __warningregistry__"
)
# Where `transformers` keeps Python's hash of a text, which is another in each process. The text itself counts.
_OF_THE_PROCESS = "_original_object_hash"


class _UnsureError(Exception):
    pass


def fingerprint(module: Any, *arguments: Any) -> str | None:
    """None if something that matters may have been missed."""
    try:
        return _Walk(module).digest((module, arguments, _settings()))
    except (_UnsureError, RecursionError):
        return None


def _settings() -> tuple[Any, ...]:
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in ("torch", "transformers")]
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    packages: list[str] = []
    for folder in sorted(set(_package_folders())):
        with suppress(OSError):
            packages += sorted(name for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info")))
    return sys.version, ascii((versions, packages)), torch.get_default_dtype(), autocast


@cache
def _package_folders() -> tuple[str, ...]:
    named = (path for path in sys.path if os.path.basename(path) in ("site-packages", "dist-packages"))
    return tuple(os.path.join(path, "") for path in (*site.getsitepackages(), site.getusersitepackages(), *named))


def _origin(name: str | None) -> str:
    """Of a Python module: "standard" and "core" count by their versions, "installed" and "own" by their code too."""
    top = (name or "").partition(".")[0]
    file = vars(sys.modules[top]).get("__file__") if sys.modules.get(top) else None
    if (
        top in sys.stdlib_module_names
        and top != "__main__"
        and (not file or file.startswith(sysconfig.get_path("stdlib")))
    ):
        return "standard"
    if top in ("torch", "numpy", "tensmith", "pybind11_builtins"):
        return (
            "installed"
            if f"{name}.".startswith(("torch.nn.modules.", "torch.nn.utils.", "torch.nn.functional."))
            else "core"
        )
    return "installed" if file and file.startswith(_package_folders()) else "own"


class _Code:
    def __init__(self, code: CodeType) -> None:
        self.code, inner = code, [_Code(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
        constants = [
            sorted(map(ascii, c)) if isinstance(c, frozenset) else c
            for c in code.co_consts
            if not isinstance(c, CodeType)
        ]
        signature = code.co_varnames, code.co_freevars, code.co_argcount, code.co_kwonlyargcount, code.co_flags
        parts = (
            code.co_code,
            code.co_exceptiontable,
            code.co_names,
            signature,
            constants,
            [each.digest for each in inner],
        )
        self.digest: str = hashlib.sha256(ascii(parts).encode()).hexdigest()
        self.inner = inner
        self.names: set[str] = set(code.co_names).union(*(each.names for each in inner))
        words = {constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier()}
        self.words: set[str] = words.union(*(each.words for each in inner))

    def imports(self) -> list[str]:
        steps = list(dis.get_instructions(self.code))
        found = [
            "." * steps[n - 2].argval + step.argval for n, step in enumerate(steps) if step.opname == "IMPORT_NAME"
        ]
        return [*found, *(name for each in self.inner for name in each.imports())]


class _Walk:
    """Each object gets a number when it is first met, and is later described by the numbers of its parts.

    An object is `strict` if the module's state or the user's code leads to it. The insides of a library need not all
    be understood, since its version stands for them.
    """

    def __init__(self, module: Any) -> None:
        self._built = {base for part in module.modules() for base in type(part).__mro__}
        self._hash = hashlib.sha256()
        self._numbers: dict[int, tuple[int, Any, bool]] = {}
        self._waiting: deque[tuple[Any, bool]] = deque()
        self._arrays: list[np.ndarray[Any, Any]] = []
        self._named = {"forward"}
        self._unnamed: defaultdict[str, list[tuple[Any, Any, bool]]] = defaultdict(list)
        self._computes_names = False
        self._files: dict[int, bool] = {}
        self._origin = cache(_origin)

    def digest(self, root: Any) -> str:
        self._add(None, True, root)
        while self._waiting:
            value, strict = self._waiting.popleft()
            strict = strict or self._is_own(value)
            try:
                self._add(value, strict, self._parts(value, strict))
            except Exception as error:  # an object of any class may raise anything
                if strict:
                    raise _UnsureError from error
            if len(self._numbers) > _MOST_OBJECTS:
                raise _UnsureError
        with Workers() as workers:
            chunks = (raw[start : start + _CHUNK] for raw in self._arrays for start in range(0, len(raw), _CHUNK))
            jobs = [workers.start(lambda chunk: hashlib.sha256(chunk.data).digest(), chunk) for chunk in chunks]
            workers.wait()
        self._hash.update(b"".join(job.result() for job in jobs))
        return self._hash.hexdigest()

    def _is_own(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, ModuleType | FunctionType):
            return self._origin((value.__globals__ if kind is FunctionType else vars(value)).get("__name__")) == "own"
        kind = value if issubclass(kind, type) else kind
        return bool(kind.__flags__ & _WRITTEN_IN_PYTHON) and self._origin(kind.__module__) == "own"

    def _add(self, owner: Any, strict: bool, parts: Any) -> None:
        self._hash.update(ascii([self._reference(part, strict) for part in (owner, *parts)]).encode())

    def _reference(self, value: Any, strict: bool) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if kind is tuple:  # Whether equal tuples are one object is chance.
            return tuple(self._reference(item, strict) for item in value)
        number, _, was_strict = self._numbers.get(id(value), (len(self._numbers), None, None))
        if was_strict is None or strict > was_strict:
            self._numbers[id(value)] = number, value, strict
            self._waiting.append((value, strict))
        return [number]

    def _parts(self, value: Any, strict: bool) -> Any:
        kind = type(value)
        if issubclass(kind, torch.Tensor | np.ndarray):
            return self._array(value)
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, ModuleType):
            return self._python_module(value)
        if kind in (staticmethod, classmethod, MethodType):
            return kind, value.__func__, getattr(value, "__self__", None)
        if kind in (property, cached_property):
            return (value.func,) if kind is cached_property else (value.fget, value.fset)
        if kind is BuiltinFunctionType or (hasattr(kind, "__get__") and hasattr(value, "__objclass__")):
            owner = getattr(value, "__self__", None)
            if isinstance(owner, ModuleType) and self._origin(owner.__name__) == "own":
                raise _UnsureError  # An extension that may have been built again.
            is_method = not isinstance(owner, ModuleType) and not type(owner).__name__.startswith(
                ("PyCapsule", "pybind")
            )
            return value.__name__, getattr(value, "__module__", None), owner if is_method else None
        if issubclass(kind, _WITHOUT_STATE) or kind.__module__ == "typing" or kind is object:
            return (kind.__qualname__,)
        if issubclass(kind, weakref.ref):
            return (value(),)
        if issubclass(kind, torch.jit.ScriptModule | torch.jit.ScriptFunction | torch.fx.Graph):
            raise _UnsureError
        if issubclass(kind, Enum):
            return kind, value.name, value.value
        if issubclass(kind, dict | MappingProxyType):
            return (
                kind,
                getattr(value, "default_factory", None),
                *(item for item in value.items() if type(item[0]) is not str or item[0] != _OF_THE_PROCESS),
                *getattr(value, "__dict__", {}).items(),
            )
        if issubclass(kind, set | frozenset):
            return kind, *sorted(value, key=lambda item: getattr(item, "__qualname__", None) or ascii(item))
        if kind is list:
            return kind, *value
        if hasattr(value, "cache_info") and hasattr(value, "__wrapped__"):
            return (value.__wrapped__,)
        if not strict and self._origin(kind.__module__) in ("standard", "core") and not callable(value):
            return (kind,)  # Such as a context variable, or the environment.
        return kind, *self._state(value)

    def _state(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Module):  # Its `__getstate__` may leave things out.
            return (object.__getstate__(value),)
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced, getattr(value, "__dict__", None)
        return *reduced[1:3], *(tuple(items or ()) for items in reduced[3:5]), getattr(value, "__dict__", None)

    def _array(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return value.shape, *value.flat
            self._arrays.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            return type(value), str(value.dtype), value.shape, getattr(value, "__dict__", None)
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_quantized:
            raise _UnsureError
        self._arrays.append(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
        return value.dtype, value.shape, value.stride(), value.requires_grad, *vars(value).items()

    def _function(self, function: FunctionType) -> Any:
        home = function.__globals__.get("__name__")
        origin, cells = self._origin(home), []
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is empty.
                cells.append((cell.cell_contents,) if name == "__class__" else cell.cell_contents)  # For `super()`.
        held = (*cells, function.__defaults__, *(function.__kwdefaults__ or {}).items())
        if origin in ("standard", "core"):
            self._add(function, False, held)  # A decorator holds what it decorates.
            return home, function.__code__.co_qualname
        code, own = _Code(function.__code__), origin == "own"
        found = [(name, function.__globals__[name]) for name in sorted(code.names & function.__globals__.keys())]
        found = [(name, value) for name, value in found if name not in _NOT_STATE]
        if own:
            found += self._checked_own(function, code, [*held, *(value for _, value in found)])
        if code.names & {"environ", "getenv"}:
            found += [(word, os.environ.get(word)) for word in sorted(code.words)]
        if own or self._uses_pytorch(function):
            self._name(code.names | code.words)
        else:  # Such as a tokenizer's. Its names would lead to all that loads, saves and trains.
            namespaces = [vars(value) for _, value in found if issubclass(type(value), ModuleType)]
            found += [(name, space[name]) for space in namespaces for name in sorted(code.names & space.keys())]
            found = [(name, value) for name, value in found if type(value) in (FunctionType, tuple, *_ATOMS)]
        self._add(function, own, (*held, *found))
        return home, code.digest

    def _uses_pytorch(self, function: FunctionType) -> bool:
        """Whether its file does."""
        space = function.__globals__
        if id(space) not in self._files:
            homes = [value.__name__ for value in space.values() if type(value) is ModuleType]
            homes += [value.__module__ for value in space.values() if issubclass(type(value), type | FunctionType)]
            self._files[id(space)] = any(str(home).partition(".")[0] == "torch" for home in homes)
        return self._files[id(space)]

    def _checked_own(self, function: FunctionType, code: _Code, used: list[Any]) -> list[tuple[str, Any]]:
        """The user's own function. The result is what else it uses."""
        package = function.__globals__.get("__package__")
        imported = [sys.modules.get(resolve_name(name, package)) for name in code.imports()]
        for value in (*used, *imported):
            home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
            if isinstance(getattr(value, "__self__", None), random.Random):
                raise _UnsureError
            if (
                isinstance(home, str)
                and self._origin(home) == "standard"
                and home.lstrip("_").split(".")[0] not in _PURE
            ):
                raise _UnsureError
        if (
            None in imported
            or code.names & _OUTSIDE
            or ("ops" in code.names and "aten" not in code.names and "torch" in code.names)
        ):
            raise _UnsureError
        if code.names & _BY_COMPUTED_NAME and not self._computes_names:
            self._computes_names = True
            self._name({name for name, waiting in self._unnamed.items() if any(own for _, _, own in waiting)})
        self._name({value.__name__ for value in used if isinstance(value, type)})  # It may know one by another name.
        return [*(("import", module) for module in imported), *vars(function).items()]

    def _own_bases(self, kind: type) -> list[type]:
        return [b for b in kind.__mro__ if b.__flags__ & _WRITTEN_IN_PYTHON and self._origin(b.__module__) == "own"]

    def _class(self, kind: type) -> Any:
        own = self._origin(kind.__module__) == "own"
        if own and not kind.__flags__ & _WRITTEN_IN_PYTHON:
            raise _UnsureError
        if self._origin(kind.__module__) != "standard":
            self._attributes(kind, own)
        # The constructors of the module's layers have run, and often read files. They count if code names the class.
        made = [(name, vars(base).get(name)) for base in self._own_bases(kind) for name in sorted(_CONSTRUCTORS)]
        if kind in self._built and kind.__name__ not in self._named:
            self._unnamed[kind.__name__].append((kind, tuple(made), False))
        else:
            self._add(kind, True, made)
        return kind.__module__, kind.__qualname__, *kind.__bases__

    def _python_module(self, module: ModuleType) -> Any:
        origin = self._origin(name := vars(module).get("__name__"))
        if origin == "own" and not str(vars(module).get("__file__") or ".py").endswith((".py", ".pyc")):
            raise _UnsureError
        if origin != "standard" or name in _PURE:
            self._attributes(module, origin == "own")
        return (name,)

    def _attributes(self, owner: Any, own: bool) -> None:
        is_class = isinstance(owner, type)
        # Their registries fill as other libraries are imported. What counts is whether a function has been replaced.
        only_code = not is_class and self._origin(owner.__name__) in ("standard", "core")
        for name, value in sorted(vars(owner).items(), key=lambda item: str(item[0])):
            is_registry = only_code and issubclass(type(value), dict | set | list)
            if name in _NOT_STATE or (is_class and name in _NOT_RUN | _CONSTRUCTORS) or is_registry:
                continue
            if (is_class and name.startswith("__")) or name in self._named or (own and self._computes_names):
                self._add(owner, own, (name, value))
            else:
                self._unnamed[name].append((owner, value, own))

    def _name(self, names: set[str]) -> None:
        for name in sorted(names - self._named):
            self._named.add(name)
            for owner, value, own in self._unnamed.pop(name, ()):
                self._add(owner, own, (name, value))
