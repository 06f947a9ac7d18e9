"""Runs kernels in the interpreter, with guard bands round all device memory and poison in what is unwritten."""

from dataclasses import replace

import numpy as np
import torch

from benchmarks.gpu_check.checks import launched
from tensmith.compiler.entry import compile_model
from tensmith.options import Options
from tensmith.runtime.device.device import Device, DeviceArray
from tensmith.runtime.device.vendors import INTERPRETER, VENDORS, Hardware
from tests.backends.cpu.harness import Bands


def guarded_device(precision="fp32", cores=4, tensor_cores=True, api=None, graphs=True, **vendor):
    """The interpreter, with the tiles that a card with this many cores would get."""
    bands = Bands()

    class Guarded(Device):
        def bytes(self, count):
            return torch.from_numpy(bands.memory(count))

        def empty(self, shape, dtype):
            memory = self.bytes(int(np.prod(shape)) * dtype.itemsize + 8)[:-8]
            return DeviceArray(memory.view(getattr(torch, dtype.name)).view(shape), self)

    hardware = Hardware(replace(VENDORS[INTERPRETER], **vendor), cores, tensor_cores)
    return Guarded(INTERPRETER, hardware, torch, torch.device("cpu"), api, precision, graphs), bands


def compiled(model, device, **options):
    return compile_model(model, Options(1, strict=True, device=device, **options))


def outputs(model, feeds, **settings):
    device, bands = guarded_device(**settings)
    found = list(compiled(model, device).run(feeds).values())
    bands.assert_intact()
    return found


def run_by(method, source, feeds, cores=8, **settings):
    """The one output, of a call in which the kind of some launch has those words."""
    device, bands = guarded_device(cores=cores, **settings)
    model = compiled(source, device, shapes={name: x.shape for name, x in feeds.items()})
    (found,) = model.run(feeds).values()
    bands.assert_intact()
    assert any(method in kind for kind in launched(model)), launched(model)
    return found
