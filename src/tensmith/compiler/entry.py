"""`tensmith.compile`. It looks in the cache first, and imports the compiler and onnx only if it must."""

from __future__ import annotations

import gc
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensmith.errors import InputError, needing_memory
from tensmith.files import HUB_SCHEME
from tensmith.frontend.exports import exported, is_module
from tensmith.frontend.snapshot import Snapshot
from tensmith.options import Options, typical_sizes
from tensmith.progress import Progress, silently
from tensmith.runtime import cache
from tensmith.runtime.arguments import Call
from tensmith.runtime.built import self_contained
from tensmith.runtime.model import Model
from tensmith.runtime.program import Port, Program
from tensmith.runtime.system import after_fork, release_freed_memory
from tensmith.runtime.workers import Workers

if TYPE_CHECKING:
    from tensmith.frontend.axes import DynamicAxes
    from tensmith.frontend.source import Source
    from tensmith.graph.nodes import Graph


def compile(
    source: Any,
    device: str = "cpu",
    *,
    threads: int | None = None,
    precision: str = "fp32",
    shapes: Mapping[str, Sequence[int]] | None = None,
    tune: bool = False,
    strict: bool = False,
    graphs: bool = True,
    memory_limit: int | str | None = None,
    blended_tiles: int | Sequence[int] | None = None,
    example_inputs: Any = None,
    seed: int | None = None,
    arithmetic: str = "fast",
    last_position: str | Sequence[str] = (),
    dynamic_axes: DynamicAxes | None = None,
) -> Model:
    """Compiles an ONNX model (a path, bytes, a ModelProto or "hf://owner/repo/file.onnx") or a PyTorch module.

    `threads` defaults to the cores that the process may use. `shapes` names typical input shapes: a hint for costs,
    never a restriction. With `tune`, close candidates are timed on this machine and the winners remembered. With
    `strict`, a node that would run outside generated code is an error. A module needs
    `example_inputs`: a tensor, a tuple of arguments or a dict of keyword arguments. The model is then called as the
    module is. Every axis is dynamic that can be, with a warning for the others. With `dynamic_axes`, as in `export`,
    exactly those are, or it is an error.

    `memory_limit`, such as "200MB", bounds a call's working memory by tiling, with the same result. `blended_tiles`
    asks for overlapping tiles of that size instead, which is approximate. `seed` fixes the model's random numbers.

    `arithmetic="plain"` uses no method or rewrite that changes rounding, and sums in one fixed order. A row's bits then
    depend on neither its batch nor the threads.

    `last_position` names outputs of shape (batch, positions, ...), such as a decoder's logits, of which only the last
    position is wanted. Work that only the others need is left out.

    `precision="bf16"` or `"int16"` allows the operands of products to be rounded to 16 bits, where that is faster.

    `device` may also be "cuda", "cuda:1", "mlu" or "triton-interpreter". Those take the `precision`s "tf32", "fp16" and
    "bf16" too, and replay each shape's kernels as a captured graph unless `graphs` is false.
    """
    options = Options.of(
        device,
        threads=threads,
        precision=precision,
        shapes=shapes,
        tune=tune,
        strict=strict,
        graphs=graphs,
        memory_limit=memory_limit,
        blended_tiles=blended_tiles,
        seed=seed,
        arithmetic=arithmetic,
        last_position=last_position,
    )
    if is_module(source):
        return _from_module(source, options, example_inputs, dynamic_axes)
    if dynamic_axes is not None:
        raise InputError("dynamic_axes is for a PyTorch module; an ONNX model declares its own axes")
    if origin := getattr(source, "_origin", None):  # What a tool made from a module.
        shapes = options.shapes or source.report.shapes
        model = compile_model(source.model, replace(options, shapes=shapes), example_inputs=example_inputs)
        model._convention = origin.call.convention
        return model
    return compile_model(source, options, example_inputs=example_inputs)


@needing_memory("compile this model")
def _from_module(module: Any, options: Options, example_inputs: Any, dynamic_axes: DynamicAxes | None) -> Model:
    from tensmith.frontend.calls import example_call

    call = example_call(module, example_inputs)
    export = exported(module, call, dynamic_axes)
    model = compile_export(export.snapshot, call, options)
    model._convention = call.convention
    return model


@needing_memory("compile this model")
def compile_export(snapshot: Snapshot, call: Call, options: Options, extends: Program | None = None) -> Model:
    """For a module that was exported with that call."""
    from tensmith.frontend.calls import arrays_of

    return _compiled(snapshot, arrays_of(call), options, silently, cached=True, extends=extends)


@needing_memory("compile this model")
def compile_model(
    source: Any, options: Options, progress: Progress = silently, *, cached: bool = True, example_inputs: Any = None
) -> Model:
    """Unless `cached`, the cache is neither read nor written."""
    examples = extends = None
    if example_inputs is None and isinstance(source, str | os.PathLike) and not str(source).startswith(HUB_SCHEME):
        snapshot = Snapshot.of_file(Path(os.fsdecode(source)))
    else:
        from tensmith.frontend.source import load_source

        source = load_source(source, example_inputs)
        snapshot, examples, extends = source.snapshot(), source.examples, source.extends
    del source  # An exported module's copy of the weights need not outlast its snapshot.
    return _compiled(snapshot, examples, options, progress, cached, extends)


def _compiled(
    snapshot: Snapshot,
    examples: dict[str, Any] | None,
    options: Options,
    progress: Progress,
    cached: bool,
    extends: Program | None = None,
) -> Model:
    if examples and not options.shapes:
        options = replace(options, shapes={name: array.shape for name, array in examples.items()})
    if options.tune and not options.is_plain:  # The winners would vary with the threads, and the bits with them.
        from tensmith.compiler.tuning import tuned

        options = tuned(snapshot, replace(options, tune=False), examples, progress)
    compiler = Compiler(snapshot, options, cached and options.device is None)
    program = compiler(progress=progress, extends=None if options.device else extends)
    if program.may_need_another:
        snapshot.hold()
    return _model(options, program, compiler if program.may_need_another else None)


def programs_for_file(source: Source, options: Options, progress: Progress = silently) -> list[Program]:
    """They are not loaded, so they may be for any processor. They surely cover the shapes that the options name."""
    from tensmith.frontend.read.model import ports

    compiler = Compiler(source.snapshot(), options, cached=False)
    examples = [typical_sizes(ports(source)[0], options.shapes)] if options.shapes else []
    return self_contained(compiler(progress=progress), compiler, examples)


def compile_graph(graph: Graph, typical: Mapping[str, int], options: Options) -> Model:
    """For a graph that was built in code, assumes nothing and needs no rewriting."""
    from tensmith.compiler.stages import generated, scheduled, with_methods

    work, typical = scheduled(graph, typical, options)
    program = generated(with_methods(work, typical, options), typical, options)
    inputs = tuple(Port(value.name, value.dtype, None) for value in graph.inputs)
    outputs = tuple(Port(name, None, None) for name in graph.output_names)
    return _model(options, replace(program, inputs=inputs, outputs=outputs), None)


def _model(options: Options, program: Program, compiler: Compiler | None) -> Model:
    if options.device is None:
        return Model(program, options.threads, compiler)
    from tensmith.runtime.device.model import DeviceModel

    return DeviceModel(options.device, program, options.threads, compiler)


_paused: list[None] = []


def _resume() -> None:
    if _paused:
        gc.enable()
        _paused.clear()


after_fork(_resume)


@contextmanager
def _freeing_afterwards() -> Iterator[None]:
    """Graphs are full of cycles, so only the garbage collector frees them, and the weights that they hold.

    It is paused meanwhile, as it would take a fifth of the time. All that the compiler made is then still young, and
    is collected without a walk over the rest of the process.
    """
    pauses = gc.isenabled()
    try:
        if pauses:
            _paused.append(None)
            gc.disable()
        yield
    finally:
        if pauses:
            _resume()
        gc.collect(1)
        release_freed_memory()


@dataclass(frozen=True)
class Compiler:
    """Makes a model's programs: the first, and later any that other inputs need."""

    snapshot: Snapshot
    options: Options
    cached: bool

    @needing_memory("compile this model")
    def __call__(
        self,
        supplied: frozenset[str] = frozenset(),
        example: Mapping[str, int] | None = None,
        beside: Program | None = None,
        progress: Progress = silently,
        extends: Program | None = None,
    ) -> Program:
        """The first arguments are those of `built.Recompile`. The last is as in a `Source`."""
        cached, snapshot = self.cached and beside is None and cache.capacity() > 0, self.snapshot
        model = snapshot.model
        assert model
        # Keys start with the model's size, so that a new model need not be hashed before it is copied.
        prefix = f"{model.size:x}_"
        earlier = [hashlib.sha256(extends.weights.data).hexdigest()] if extends and cached else []

        def key() -> str:
            files = [copy.digest for copy in snapshot.copies] + earlier
            return prefix + cache.key_of(files, self.options, sorted(supplied), sorted((example or {}).items()))

        def locations_key() -> str:
            """Only parsing tells which other files belong to a model, so the answer is cached too."""
            return prefix + cache.key_of("external data", model.digest)

        if cached and cache.has_keys_like(prefix):
            for location in (snapshot.path and cache.fetch(locations_key())) or ():
                snapshot.beside(location)
            if found := cache.fetch_program(key()):
                return found
        with Workers() as meanwhile:  # Copying a large file takes about as long as these imports.
            meanwhile.start(model.data)
            from tensmith.compiler.stages import build_program
            from tensmith.frontend.source import StoredSource

            meanwhile.wait()
        source = StoredSource(snapshot)
        source.extends = extends
        for copy in snapshot.copies:
            copy.data()  # What is hashed for the key is then the very bytes that are compiled.
        spool = cache.spool(cache.weights_key(key()) if cached else None)
        with _freeing_afterwards():
            program = build_program(source, self.options, progress, supplied, example, beside, spool)
            del source
        if cached:
            if snapshot.external:
                cache.store(locations_key(), sorted(snapshot.external))
            cache.store_program(key(), program)
        return program
