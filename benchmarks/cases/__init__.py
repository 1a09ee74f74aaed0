"""The table of cases. Any module here adds to it by defining `CASES`, `GPU_CASES` or both."""

import importlib
import pkgutil


def load(table="CASES"):
    modules = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return [case for name in modules for case in getattr(importlib.import_module(name), table, ())]
