"""Fast, accurate least squares on CuPy or NumPy."""

from gpulsq.api import factor, fit, lstsq, pinv, solve, solve_groups, solve_rolling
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
