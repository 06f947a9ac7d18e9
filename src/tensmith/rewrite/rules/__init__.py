"""The rules, one file for each family. Importing the package fills the table."""

from importlib import import_module
from pkgutil import iter_modules

FAMILIES = [module.name for module in iter_modules(__path__)]  # Sorted, so rules are always tried in one order.

for family in FAMILIES:
    import_module(f"{__name__}.{family}")
