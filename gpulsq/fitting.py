"""The entry point `fit`. It is apart from the others, which need not wait for its imports."""

import functools
from collections.abc import Callable
from typing import ParamSpec

from gpulsq.regression import fit as regression
from gpulsq.regression.results import Fit
from gpulsq.streaming import is_dask

_Arguments = ParamSpec("_Arguments")


def _also_on_dask(in_memory: Callable[_Arguments, Fit]) -> Callable[_Arguments, Fit]:
    @functools.wraps(in_memory)
    def either(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Fit:
        if not is_dask(*args, *kwargs.values()):
            return in_memory(*args, **kwargs)
        from gpulsq.streaming import dask

        on_dask: Callable[..., Fit] = dask.fit
        return on_dask(*args, **kwargs)

    either.__module__ = __name__  # so that it pickles by name
    return either


fit = _also_on_dask(regression.fit)
