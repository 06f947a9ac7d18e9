"""Hand-written kernels. Each module enters its own in `table.GENERATORS`, so a new file here needs no other change."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
