"""Fast, accurate least squares on CuPy or NumPy."""

from gpulsq.api import factor, lstsq, pinv, solve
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
    "factor",
    "lstsq",
    "pinv",
    "solve",
]
