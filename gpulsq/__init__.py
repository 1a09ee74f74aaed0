"""Fast, accurate least squares on CuPy or NumPy."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpulsq.api import factor, lstsq, pinv, solve, solve_groups, solve_rolling
    from gpulsq.backend.devices import default_device
    from gpulsq.decompositions.factor import Factor
    from gpulsq.errors import (
        DeviceError,
        GpulsqError,
        InputError,
        InputTypeError,
        MethodError,
        NonFiniteError,
        ShapeError,
    )
    from gpulsq.fitting import fit
    from gpulsq.regression.results import Fit
    from gpulsq.regression.ridge import RidgeFit, ridge_cv
    from gpulsq.result import Solution
    from gpulsq.streaming.accumulator import Accumulator

__version__ = "0.1.0"

__all__ = [
    "Accumulator",
    "DeviceError",
    "Factor",
    "Fit",
    "GpulsqError",
    "InputError",
    "InputTypeError",
    "MethodError",
    "NonFiniteError",
    "RidgeFit",
    "ShapeError",
    "Solution",
    "default_device",
    "factor",
    "fit",
    "lstsq",
    "pinv",
    "ridge_cv",
    "solve",
    "solve_groups",
    "solve_rolling",
]

# Each is imported when it is first used, so that a script pays only for what it calls.
_HOMES = {
    "api": ("factor", "lstsq", "pinv", "solve", "solve_groups", "solve_rolling"),
    "backend.devices": ("default_device",),
    "decompositions.factor": ("Factor",),
    "errors": tuple(name for name in __all__ if name.endswith("Error")),
    "fitting": ("fit",),
    "regression.results": ("Fit",),
    "regression.ridge": ("RidgeFit", "ridge_cv"),
    "result": ("Solution",),
    "streaming.accumulator": ("Accumulator",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            found = globals()[name] = getattr(importlib.import_module(f"gpulsq.{home}"), name)
            return found
    raise AttributeError(f"module 'gpulsq' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
