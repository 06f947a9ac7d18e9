"""Execution providers: which exist here, and what they mean for `tensmith.compile`."""

import ctypes
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from tensmith.errors import TensmithError, quoted
from tensmith.runtime.device.device import open_device

Providers = Sequence[str | tuple[str, Mapping[Any, Any]]] | None
ProviderOptions = Sequence[Mapping[Any, Any]] | None

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# Options of the CUDA provider that do more than tune it.
_IGNORED = {"gpu_mem_limit", "user_compute_stream", "gpu_external_alloc"}


def _obstacle(device: str) -> str | None:
    try:
        ctypes.CDLL("libcuda.so.1")  # Without the driver, there is no need to spend seconds on importing PyTorch.
        open_device(device)
    except OSError:
        return "NVIDIA's driver is not installed"
    except TensmithError as error:
        return str(error)
    return None


def get_available_providers() -> list[str]:
    return [CPU] if _obstacle("cuda") else [CUDA, CPU]


def compile_options(providers: Mapping[str, Mapping[str, str]]) -> dict[str, Any]:
    """The first provider runs the whole model. Unlike in ONNX Runtime, TF32 is off unless it is asked for."""
    if next(iter(providers)) == CPU:
        return {}
    options = providers[CUDA]
    precision = "tf32" if options.get("use_tf32") in ("1", "True") else "fp32"
    graphs = options.get("enable_cuda_graph") not in ("0", "False")
    return {"device": f"cuda:{options.get('device_id', 0)}", "precision": precision, "graphs": graphs}


def chosen_providers(providers: Providers, options: ProviderOptions) -> dict[str, dict[str, str]]:
    """Those that exist, in order, with their options. As in ONNX Runtime, any other is only a warning."""
    entries = [providers] if isinstance(providers, str) else list(providers or ())
    if entries and options and len(options) != len(entries):
        raise ValueError("`providers` and `provider_options` must be equally long")
    asked: dict[str, Mapping[Any, Any]] = {}
    for place, entry in enumerate(entries):
        match (entry, options[place] if options else {}) if isinstance(entry, str) else entry:
            case (str() as name, _) if name in asked:
                warnings.warn(f"the provider {quoted(name)} is listed twice; the first counts", stacklevel=3)
            case (str() as name, Mapping() as own):
                asked[name] = own
            case _:
                raise ValueError("a provider is a name, or a pair of a name and a dict of options")
    chosen, missing = {}, {}
    for name, own in asked.items():
        texts = {str(key): str(value) for key, value in own.items()}
        if name == CUDA and (obstacle := _obstacle(compile_options({CUDA: texts})["device"])):
            missing[name] = f" ({obstacle})"
        elif name in (CPU, CUDA):
            chosen[name] = texts if name == CUDA else {}
        else:
            missing[name] = ""
    chosen.setdefault(CPU, {})
    for key in _IGNORED & chosen.get(CUDA, {}).keys():
        warnings.warn(f"Tensmith ignores the provider option {quoted(key)}", stacklevel=3)
    for name, cause in missing.items():
        warnings.warn(f"the provider {quoted(name)} is not available{cause}; using {next(iter(chosen))}", stacklevel=3)
    return chosen
