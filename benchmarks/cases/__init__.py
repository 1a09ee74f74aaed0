"""The table of cases. Each module here adds its `CASES` to it."""

import importlib
import pkgutil


def load():
    modules = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return [case for name in modules for case in importlib.import_module(name).CASES]
