"""`InstanceNormDropout`: two PyTorch layers as one pass over memory."""

import numbers
import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from tensmith.compiler.entry import compile_graph
from tensmith.errors import InputError, UnsupportedError, quoted
from tensmith.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from tensmith.graph.nodes import Graph
from tensmith.options import Options
from tensmith.runtime.device.vendors import VENDORS
from tensmith.runtime.model import Model
from tensmith.runtime.system import after_fork
from tensmith.torch.norm_graphs import TYPICAL_SIZES, Variant, backward_graph, forward_graph

_DTYPES = {torch.float16: FLOAT16, torch.bfloat16: BFLOAT16, torch.float32: FLOAT32, torch.float64: FLOAT64}
_TO_MEMORY, _FROM_MEMORY = (0, 2, 3, 1), (0, 3, 1, 2)
_MOST_PLANES = 16  # Each costs a compilation, so a stream of new sizes must soon share one kernel.
_planes: set[tuple[int, int]] = set()
_salts: dict[int, int] = {}  # By the seed of PyTorch's generator, so that seeding it again ends the salting.


def _salt_inherited_seed() -> None:
    """A forked worker repeats its parent's generator. PyTorch seeds that with more than 32 bits, and people do not."""
    if (seed := torch.initial_seed()) >= 2**32:
        _salts[seed] = secrets.randbits(63)


after_fork(_salt_inherited_seed)


@lru_cache(maxsize=256)
def _compiled(direction: Callable[[Variant], Graph], variant: Variant, device: str, threads: int) -> Model:
    return compile_graph(direction(variant), TYPICAL_SIZES, Options.of(device, threads=threads))


@lru_cache(maxsize=256)
def _scalar(value: float, dtype: Any, device: Any) -> Tensor:
    """Kept, so that a call need not send it to the device."""
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=dtype, device=device)


def _device_of(x: Tensor) -> str:
    return str(x.device)


def _plane_of(x: Tensor) -> tuple[int, int] | None:
    """A device keeps a plane of known size in registers, and so reads it once. The first few sizes get such kernels."""
    plane = x.shape[2], x.shape[3]
    if _device_of(x) == "cpu":
        return None
    if len(_planes) < _MOST_PLANES:
        _planes.add(plane)
    return plane if plane in _planes else None


def _run(direction: Callable[[Variant], Graph], variant: Variant, given: Mapping[str, Tensor | None]) -> list[Tensor]:
    """Tensors are handed over, and taken back, without a copy."""
    x: Tensor = given["x"]
    model = _compiled(direction, variant, _device_of(x), torch.get_num_threads())
    feeds = {}
    for port in model.inputs:
        tensor: Tensor = given[port.name]
        tensor = tensor.detach().permute(_TO_MEMORY) if tensor.ndim == 4 and variant.channels_last else tensor.detach()
        tensor = tensor.contiguous()
        if model.device == "cpu":
            tensor = tensor.reshape(-1).view(torch.uint8).numpy().view(port.dtype).reshape(tensor.shape)
        elif tensor.device != x.device:  # The key.
            tensor = tensor.numpy()
        feeds[port.name] = tensor
    image, *vectors = model.run(feeds).values()
    if model.device == "cpu":
        image, vectors = torch.from_numpy(image.view("u1")).view(x.dtype), list(map(torch.from_numpy, vectors))
    return [image.permute(_FROM_MEMORY) if variant.channels_last else image, *vectors]


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, variant: Variant, rest: dict[str, Tensor]) -> Any:
        y, *moments = _run(forward_graph, variant, {"x": x, "weight": weight, "bias": bias, **rest})
        ctx.save_for_backward(x, weight)
        ctx.mark_non_differentiable(*moments)
        ctx.variant, ctx.rest = replace(variant, tracking=False), rest
        return y.detach(), *moments  # Autograd lets nobody change a view in place, as a following ReLU may.

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, gradient: Tensor, *unused: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        given = {"x": x, "weight": weight, "gradient": gradient, **ctx.rest}
        return *_run(backward_graph, ctx.variant, given), None, None


def _checked_probability(p: Any) -> float:
    if not isinstance(p, numbers.Real) or not 0 <= float(p) <= 1:
        raise InputError(f"dropout_p must be a probability from 0 to 1, not {quoted(repr(p))[1:-1]}")
    return float(p)


class InstanceNormDropout(nn.InstanceNorm2d):  # type: ignore[misc]
    """`nn.InstanceNorm2d` followed by `nn.Dropout`, with the same parameters and state.

    Masks follow `torch.manual_seed`, but are not the ones that `nn.Dropout` would draw. Kernels are compiled on first
    use, once for each number of channels, type and layout.
    """

    def __init__(
        self,
        num_features: int = 64,
        eps: float = 1e-5,
        affine: bool = True,
        dropout_p: float = 0.1,
        track_running_stats: bool = False,
        *,
        momentum: float = 0.1,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if not isinstance(num_features, numbers.Integral) or num_features < 1:
            raise InputError(f"num_features must be a positive whole number, not {quoted(repr(num_features))[1:-1]}")
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device=device, dtype=dtype)
        self.dropout_p: float = _checked_probability(dropout_p)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, dropout_p={self.dropout_p}"

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():  # A file can only hold the standard layers.
            return nn.functional.dropout(super().forward(x), self.dropout_p, self.training)
        return self._fused(x)

    def _check(self, x: Tensor) -> None:
        shape, channels = tuple(x.shape), self.num_features
        if x.ndim not in (3, 4):
            raise InputError(f"InstanceNormDropout takes (batch, {channels}, height, width), but got shape {shape}")
        if shape[-3] != channels:
            hint = " Is the last axis the channels? Use x.permute(0, 3, 1, 2)." if shape[-1] == channels else ""
            raise InputError(f"InstanceNormDropout has {channels} channels, but shape {shape} has {shape[-3]}.{hint}")
        if x.dtype not in _DTYPES:
            raise InputError(f"InstanceNormDropout takes floating-point tensors, not {x.dtype}")
        if shape[-2:] == (1, 1) and (self.training or not self.track_running_stats):
            raise InputError(f"InstanceNormDropout needs more than one pixel to normalise, but got shape {shape}")
        if x.device.type not in ("cpu", *VENDORS):
            raise UnsupportedError(f"InstanceNormDropout has no back end for {quoted(str(x.device))}")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _fused(self, x: Tensor) -> Tensor:
        self._check(x)
        if x.ndim == 3:
            return self._fused(x[None])[0]
        if x.numel() == 0:
            return x.clone()
        ratio = _checked_probability(self.dropout_p) if self.training else 0.0
        variant = Variant(
            channels=int(self.num_features),
            dtype=_DTYPES[x.dtype],
            channels_last=not x.is_contiguous() and x.stride(1) == 1,
            epsilon=float(self.eps),
            dropping=ratio > 0,
            own_statistics=self.training or not self.track_running_stats,
            tracking=self.training and self.track_running_stats,
            plane=_plane_of(x),
        )
        like = {"dtype": torch.promote_types(x.dtype, torch.float32), "device": x.device}
        weight = torch.ones(variant.channels, **like) if self.weight is None else self.weight.to(**like)
        bias = torch.zeros(variant.channels, **like) if self.bias is None else self.bias.to(**like)
        rest: dict[str, Tensor] = {}
        if variant.dropping:
            # Drawn from PyTorch's generator, the key follows manual_seed, and checkpointing replays it.
            key = torch.empty(2, dtype=torch.int64, device="cpu").random_() ^ _salts.get(torch.initial_seed(), 0)
            rest |= {"key": key, "ratio": _scalar(ratio, like["dtype"], x.device)}
        if not variant.own_statistics:
            rest["mean"] = self.running_mean.to(**like, copy=True)
            rest["variance"] = self.running_var.to(**like, copy=True)
        y, *moments = _Function.apply(x, weight, bias, variant, rest)
        if variant.tracking:
            pixels = x.shape[2] * x.shape[3]
            unbiased = moments[0], moments[1] * (pixels / (pixels - 1))
            for running, seen in zip((self.running_mean, self.running_var), unbiased, strict=True):
                running.lerp_(seen.to(running), self.momentum or 0.0)
        return y
