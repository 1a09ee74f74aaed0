"""What the names in a formula mean, where they are not columns."""

import builtins
import copy
import functools
import importlib
import inspect
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Number
from types import ModuleType
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS, stateful_transform

from gpulsq.errors import InputError
from gpulsq.inputs.terms import check_width


def _past_gaps(transform: Callable[..., Any]) -> Callable[..., Any]:
    """formulaic's own take their mean over all rows, so that one NaN would spoil every row."""

    @stateful_transform
    def apply(data: Any, *arguments: Any, _state: Any = None, **keywords: Any) -> Any:
        data = np.asarray(data, dtype=float)
        if not _state:
            complete = np.isfinite(data).all(axis=tuple(range(1, data.ndim)))
            transform(data[complete], *arguments, _state=_state, **keywords)
        return transform(data, *arguments, _state=_state, **keywords)

    return apply


def _within_limits(name: str) -> Callable[..., Any]:
    """For a transform whose arguments say how many columns it makes."""
    transform: Any = TRANSFORMS[name]

    @functools.wraps(transform)
    def apply(data: Any, *arguments: Any, **keywords: Any) -> Any:
        sizes = [keywords.get(key) for key in ("degree", "df", "knots", "levels")]
        for size in [*sizes, *arguments[:3]]:
            if isinstance(size, Integral | range | list | np.ndarray):
                count = int(size) if isinstance(size, Integral) else len(size)
                check_width(f"{name}(...)", count, len(data))
        return transform(data, *arguments, **keywords)

    return apply


FUNCTIONS: dict[str, Any] = (
    TRANSFORMS
    | {name: _past_gaps(TRANSFORMS[name]) for name in ("center", "scale", "standardize")}
    | {name: _within_limits(name) for name in ("poly", "bs", "cc", "cr", "cs", "hashed", "C")}
)


class Variables(dict[str, Any]):
    """Copies of the caller's variables, so that `predict` uses the values that the fit did."""

    def __reduce__(self) -> tuple[Any, ...]:
        modules = {n: value.__name__ for n, value in self.items() if isinstance(value, ModuleType)}
        return _restored, ({n: value for n, value in self.items() if n not in modules}, modules)


def _restored(values: Mapping[str, Any], modules: Mapping[str, str]) -> Variables:
    return Variables(values, **{n: importlib.import_module(own) for n, own in modules.items()})


def callers_variables(names: Iterable[str], rows: int) -> Variables:
    """Those of `names` that the code which called gpulsq has."""
    found, scope = Variables(), _callers_scope()
    for name in names:
        if name not in scope:
            continue
        value = scope[name]
        if (name in FUNCTIONS or hasattr(builtins, name)) and not isinstance(value, Number):
            continue  # a matrix C or I must not hide the function
        if isinstance(shape := getattr(value, "shape", None), tuple) and shape[:1] == (rows,):
            raise InputError(
                f"The formula uses the variable {name!r}, which has a value for each row. Take "
                "such values from columns of the frame, by name, so that predict can do so too."
            )
        is_code = isinstance(value, ModuleType) or callable(value)
        found[name] = value if is_code else copy.deepcopy(value)
    return found


def _callers_scope() -> Mapping[str, Any]:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("gpulsq."):
        frame = frame.f_back
    if frame is None:
        return {}
    scopes = [dict(frame.f_locals)]
    # A comprehension's frame holds only those of its function's variables that its code names.
    while frame.f_back and frame.f_code in frame.f_back.f_code.co_consts:
        frame = frame.f_back
        scopes.append(dict(frame.f_locals))
    return ChainMap(*scopes, frame.f_globals)
