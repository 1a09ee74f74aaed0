"""The errors gpulsq raises. Each is also the built-in or NumPy type that callers already catch."""

from numpy.linalg import LinAlgError


class GpulsqError(Exception):
    """Base class of every error that gpulsq raises on purpose."""


class InputError(GpulsqError, ValueError):
    """An argument has a value that cannot be used."""


class InputTypeError(GpulsqError, TypeError):
    """An argument is of a kind that cannot be used, such as text or a sparse matrix."""


class ShapeError(InputError, LinAlgError):
    """The shapes of the arguments do not fit together."""


class NonFiniteError(InputError, LinAlgError):
    """The data hold a NaN or an infinity that `missing` does not allow."""


class MethodError(GpulsqError, LinAlgError):
    """The forced `method` cannot solve this problem."""


class DeviceError(GpulsqError, RuntimeError, ValueError):
    """The device asked for cannot be used, or the inputs lie on different devices."""
