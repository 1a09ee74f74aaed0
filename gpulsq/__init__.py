"""Fast, accurate least squares on CuPy or NumPy."""

from gpulsq.api import factor, lstsq, pinv, solve, solve_groups, solve_rolling
from gpulsq.backend.devices import default_device
from gpulsq.decompositions import Factor
from gpulsq.errors import (
    DeviceError,
    GpulsqError,
    InputError,
    InputTypeError,
    MethodError,
    NonFiniteError,
    ShapeError,
)
from gpulsq.result import Solution

__version__ = "0.1.0"

__all__ = [
    "DeviceError",
    "Factor",
    "GpulsqError",
    "InputError",
    "InputTypeError",
    "MethodError",
    "NonFiniteError",
    "ShapeError",
    "Solution",
    "default_device",
    "factor",
    "lstsq",
    "pinv",
    "solve",
    "solve_groups",
    "solve_rolling",
]
