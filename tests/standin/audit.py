"""Prints each way in which the stand-in offers more than the installed CuPy. Needs no driver."""

import ast
import importlib
import importlib.util
import inspect
import pkgutil
import re
from pathlib import Path
from types import ModuleType

from tests.standin import MODULES, names, ndarray


def real_members(path):
    """A module's members; where importing needs the CUDA libraries, its functions' syntax trees."""
    try:
        module = pkgutil.resolve_name(path)
        return {n: getattr(module, n) for n in vars(MODULES[path]) if hasattr(module, n)}
    except (ImportError, AttributeError):
        package, *parts = path.split(".")
        place = Path(importlib.import_module(package).__file__).parent.joinpath(*parts)
        files = place.glob("*.py") if place.is_dir() else [place.with_suffix(".py")]
        nodes = (node for file in files for node in ast.parse(file.read_text("utf-8")).body)
        return {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}


def parameters(function):
    """The names of the parameters, or None where the function does not tell."""
    if isinstance(function, ast.FunctionDef):
        return [argument.arg for argument in function.args.args + function.args.kwonlyargs]
    if inspect.isfunction(function):
        found = inspect.signature(function).parameters.values()
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in found):
            return None
        return [parameter.name for parameter in found]
    # Cython puts the signature on the first line of the docstring.
    line = re.match(r"[\w.]+\((.*)\)", function.__doc__ or "")
    return line and [item.split("=")[0].split()[-1] for item in line[1].split(",") if item]


def public(namespace):
    return {n: x for n, x in vars(namespace).items() if not n.startswith("_") or n in DUNDERS}


DUNDERS = {name for name, x in vars(ndarray).items() if name.startswith("__") and callable(x)}
DUNDERS -= {"__init__"}


def differences(path, ours, theirs):
    if inspect.isfunction(ours) and (real := parameters(theirs)):
        if hasattr(ours, "keywords"):
            yield from (f"{path} takes no {key}" for key in ours.keywords - set(real))
        elif not path.rpartition(".")[2].startswith("__"):
            offered = inspect.signature(ours).parameters.values()
            named = [p.name for p in offered if p.default is not p.empty]
            yield from (f"{path} takes no {key}" for key in named if key not in real)
    elif inspect.isclass(ours) and ours.__module__.startswith("tests."):
        for name, member in public(ours).items():
            if not hasattr(theirs, name):
                yield f"{path}.{name} does not exist"
            else:
                yield from differences(f"{path}.{name}", member, getattr(theirs, name))
        if "__init__" in vars(ours) and ours is not ndarray:
            for key in list(inspect.signature(ours).parameters):
                if key not in theirs.__doc__:
                    yield f"{path} takes no {key}"


def audit():
    import cupy

    for path, module in MODULES.items():
        if path.startswith("cupy_backends"):  # compiled, and loads only with cuBLAS
            continue
        real = real_members(path)
        for name, member in public(module).items():
            if isinstance(member, ModuleType):
                continue
            if name in real:
                yield from differences(f"{path}.{name}", member, real[name])
            else:
                yield f"{path}.{name} does not exist"
    for name in names.UFUNCS:
        if not isinstance(getattr(cupy, name, None), cupy.ufunc):
            yield f"cupy.{name} is not a ufunc"
    for lacking in names.LACKING:
        path, _, name = lacking.rpartition(".")
        if hasattr(importlib.import_module(path), name):
            yield f"{lacking} exists now"


if __name__ == "__main__":
    for difference in audit():
        print(difference)
