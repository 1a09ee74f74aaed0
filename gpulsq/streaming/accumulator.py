"""Least squares on rows that are each seen once."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from gpulsq.backend.cpu import CPU
from gpulsq.backend.devices import choose_backend
from gpulsq.errors import InputError, InputTypeError, ShapeError
from gpulsq.options import Options
from gpulsq.problem import Problem, numeric_array
from gpulsq.regression.sandwich import covariance_kind
from gpulsq.result import Solution
from gpulsq.streaming import finish
from gpulsq.streaming.columns import Columns
from gpulsq.streaming.plain import Plan
from gpulsq.streaming.reduction import Form, Reduced, reduce
from gpulsq.streaming.sums import Sums
from gpulsq.streaming.waiting import Waiting

if TYPE_CHECKING:
    from gpulsq.regression.results import Fit

FORMAT = 1  # of a pickle; docs/streaming.md describes it
_ARRAYS = ("products", "products_low", "squares", "squares_low", "scale", "count", "log_weights")


class Accumulator:
    """Takes rows in chunks, in memory that does not grow with them, and solves at any time.

    The answer is about as accurate as Householder QR of all the rows, with `solve`'s rank rule.
    Several threads may share one. They take turns, so their order sets the last bits.

    Args:
        missing: what a NaN does, as in `solve`. Under "drop", once a target has a gap of its own,
            each target keeps its own d x d sums.
        precise: form every product in doubled precision, even where plain ones are safe.
        device: where the chunks are reduced, as in `solve`. Results are CuPy arrays if any chunk
            was one.
    """

    def __init__(
        self, *, missing: str = "raise", precise: bool = False, device: str | None = None
    ) -> None:
        self._options, self._device = Options(missing=missing, precise=precise), device
        choose_backend({}, device, 0.0)
        self._form: Form | None = None
        self._reduced: Reduced | None = None
        self._plan: Plan | None = None
        self._waiting: Waiting | None = None
        self._columns, self._rows = Columns(), 0
        self._lock = threading.RLock()

    @property
    def rows(self) -> int:
        """How many rows it was given, with those that were dropped or have weight zero."""
        return self._rows

    def __repr__(self) -> str:
        if self._form is None:
            return "Accumulator(no rows)"
        return f"Accumulator({self._form.describe()}, n = {self._rows})"

    def update(self, A: Any, b: Any, weights: Any = None) -> Self:
        """Add rows: A is (n, d), and b and weights are (n,) or (n, k). Any n will do, even zero.

        The arrays are not kept, so they may be refilled. After an error nothing has changed.
        The columns of a frame are matched by name to those of the first frame.
        """
        with self._lock:
            if self._waiting is not None and self._waiting.takes(A, b, weights):
                self._wait(self._waiting, A, b, weights)
            else:
                self._check_and_add(A, b, weights)
        return self

    def _check_and_add(self, A: Any, b: Any, weights: Any) -> None:
        if b is None:
            raise InputTypeError("b is None. Give the targets of these rows, as (n,) or (n, k).")
        columns, A, b, weights = self._columns.read(A, b, weights)
        if (A := numeric_array(A, "A")).ndim < 2:
            raise ShapeError(
                f"A has shape {A.shape}, but must be (n, d). For one row, pass A[None] and [b]; "
                "for one column, A[:, None]."
            )
        problem = Problem(A, b, weights, self._options, self._device)
        own = Form.of(problem)
        form = own if self._form is None else self._form.joined(own)
        if Waiting.suits(problem):
            if self._waiting is None or not self._waiting.holds(problem):
                self._reduced, self._plan = self._with_waiting()
                self._waiting = Waiting(problem)
            self._waiting.learn(problem)
            self._wait(self._waiting, *map(problem.inputs.get, ("A", "b", "weights")))
        else:
            with problem.backend.session(problem.columns):
                found, plan = reduce(problem, self._plan)
                self._reduced, self._plan = _sum(self._reduced, found), plan
            self._rows += problem.rows
        self._form, self._columns = form, columns

    def _wait(self, waiting: Waiting, A: Any, b: Any, weights: Any) -> None:
        if waiting.rows + len(A) > waiting.capacity:
            self._reduced, self._plan = self._with_waiting()
            waiting.clear()
        waiting.add(A, b, weights)
        self._rows += len(A)

    def _with_waiting(self) -> tuple[Reduced | None, Plan | None]:
        """The sums and the plan as they would be after the rows that wait."""
        if self._waiting is None or (self._reduced is not None and not self._waiting.rows):
            return self._reduced, self._plan
        with CPU.session(self._waiting.columns):
            problem = Problem(*self._waiting.arrays(), self._options, "cpu")
            found, plan = reduce(problem, self._plan)
        return _sum(self._reduced, found), plan

    def merge(self, other: "Accumulator") -> Self:
        """Add the rows of `other`, which is left as it was."""
        if not isinstance(other, Accumulator):
            raise InputTypeError(f"merge takes an Accumulator, not {type(other).__name__}.")
        if other._options.missing != self._options.missing:
            raise InputError(
                f"An accumulator with missing={self._options.missing!r} cannot take one with "
                f"missing={other._options.missing!r}. Give both the same."
            )
        with other._lock:  # never both locks, since `other` may be merging this one
            if other._form is None:
                return self
            total, columns, rows = other._total(), other._columns, other._rows
        with self._lock:
            form = total.form if self._form is None else self._form.joined(total.form)
            columns = self._columns.joined(columns)
            self._reduced = _sum(self._reduced, total)
            self._form, self._columns, self._rows = form, columns, self._rows + rows
        return self

    def _total(self) -> Reduced:
        """With the rows that wait. They go on waiting, so that looking never changes a bit."""
        with self._lock:
            if self._form is None:
                raise InputError("This accumulator has had no chunk yet. Call update(A, b) first.")
            total, _ = self._with_waiting()
            assert total is not None
            return replace(total, form=self._form)

    def solve(
        self, *, method: str = "auto", ridge: float = 0.0, rcond: float | None = None
    ) -> Solution:
        """What `gpulsq.solve` gives for the rows so far. The keywords are its own."""
        options = replace(self._options, method=method, ridge=ridge, rcond=rcond).as_in_lstsq()
        return finish.solution(self._total(), options)

    def fit(
        self,
        *,
        intercept: bool = True,
        cov: str = "classical",
        method: str = "auto",
        ridge: float = 0.0,
        rcond: float | None = None,
        use_t: bool | None = None,
        names: Sequence[str] | None = None,
        targets: Sequence[str] | None = None,
    ) -> "Fit":
        """What `gpulsq.fit` gives for the rows so far, but for residuals and leverage.

        `names` and `targets` name the columns of A and of b, in place of the frames' own names.
        """
        if covariance_kind(cov, cov == "cluster") != "classical":
            raise InputError(
                f"cov={cov!r} needs each row's residual, and an accumulator keeps no rows. Use "
                "gpulsq.streaming.chunks.fit_chunks or Dask, which read them twice."
            )
        options = replace(self._options, method=method, ridge=ridge, rcond=rcond).as_in_lstsq()
        fitted = finish.Fitted(self._total(), options, intercept)
        names = self._columns.names if names is None else names
        targets = self._columns.target_names if targets is None else targets
        return fitted.result(names=names, targets=targets, use_t=use_t)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            state: dict[str, Any] = {"format": FORMAT, "rows": self._rows}
            state |= {"missing": self._options.missing, "precise": self._options.precise}
            if self._form is not None:
                state |= self._form._asdict() | self._columns._asdict()
                state |= dict(zip(_ARRAYS, self._total().sums.on(CPU).arrays(), strict=True))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("format") != FORMAT:
            raise InputError(
                f"This accumulator was saved in format {state.get('format')}, and this version of "
                f"gpulsq reads format {FORMAT}. Load it with the version that saved it."
            )
        Accumulator.__init__(self, missing=state["missing"], precise=state["precise"])
        self._rows = state["rows"]
        if "columns" in state:
            self._form = Form(*(state[name] for name in Form._fields))
            self._columns = Columns(*map(state.get, Columns._fields))
            sums = Sums.of_arrays(CPU, [state[name] for name in _ARRAYS])
            self._reduced = Reduced(self._form, sums)


def _sum(one: Reduced | None, other: Reduced) -> Reduced:
    return other if one is None else one + other
