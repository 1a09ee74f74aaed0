"""Least squares on rows that are never all in memory: `Accumulator`, files in chunks, and Dask.

Every chunk becomes `sums.Sums`, its products in doubled precision. Those add without error, and
`factor` turns them into a small problem for the common solver.
"""

import sys
from typing import Any

import numpy as np

from gpulsq.problem import unwrapped


def is_dask(*values: Any) -> bool:
    """Whether any value is a Dask collection, or a pair that holds one, as `cluster` may be."""
    if "dask" not in sys.modules:  # then nobody can have made one
        return False
    return any(
        type(part) is not np.ndarray and hasattr(type(unwrapped(part)), "__dask_graph__")
        for value in values
        for part in (value if isinstance(value, list | tuple) and len(value) <= 2 else (value,))
    )
