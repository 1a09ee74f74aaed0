"""Real arrays on the way in, and host arrays on the way out."""

from typing import Any

import numpy as np

from gpulsq.backend.devices import as_array, backend_of
from gpulsq.backend.protocol import Array
from gpulsq.errors import InputTypeError
from gpulsq.inputs.columns import unboxed
from gpulsq.problem import numeric_array


def real_array(value: Any, name: str) -> Array:
    array = numeric_array(unboxed(value), name)
    if array.dtype.kind == "c":
        raise InputTypeError(
            f"{name} is complex, and regression takes real data. gpulsq.solve gives complex "
            "coefficients, with or without a ridge."
        )
    return array


def on_host(value: Any) -> np.ndarray:
    array = as_array(value)
    if type(array) is np.ndarray:
        return array
    backend = backend_of(array)
    with backend.session():
        return backend.to_host(array)
