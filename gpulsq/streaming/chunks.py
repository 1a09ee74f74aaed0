"""`fit` for rows that can be read more than once, but never held: files, and Dask's blocks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from gpulsq.errors import InputError
from gpulsq.options import Options
from gpulsq.regression.hac import check_lags
from gpulsq.regression.results import Fit
from gpulsq.regression.sandwich import covariance_kind
from gpulsq.streaming.chunk import Chunk, ChunkProblem, Place, past_missing_labels
from gpulsq.streaming.columns import Columns
from gpulsq.streaming.finish import Fitted
from gpulsq.streaming.plain import Plan
from gpulsq.streaming.reduction import Reduced, reduce, reduce_groups
from gpulsq.streaming.scores import CHANGED, Meat, Scores, SecondPass

__all__ = ["Chunk", "fit_chunks"]


class Table(Protocol):
    """Rows that can be passed over."""

    # These are known after `reduce`.
    rows: int
    clustered: bool
    place: Place

    def reduce(self) -> Reduced: ...

    def meat(self, second: SecondPass) -> Meat: ...


def fit_chunks(
    read: Callable[[], Iterable[Chunk]],
    *,
    names: Sequence[str] | None,
    targets: Sequence[str] | None,
    intercept: bool = True,
    cov: str = "classical",
    lags: int | None = None,
    use_t: bool | None = None,
    ridge: float = 0.0,
    missing: str = "raise",
    device: str | None = None,
) -> Fit:
    """What `gpulsq.fit` gives for all the chunks joined, but for residuals and leverage.

    `read()` yields the chunks. It is called a second time only for a robust covariance, and must
    then yield the same rows. Memory grows with the groups and the clusters, never with the rows.
    `names` and `targets` name the columns of X and y. The other keywords are `fit`'s.
    """
    options = Options(ridge=ridge, missing=missing)
    table = _Read(read, Place(0, 0, names=names, targets=targets), options, device, cov)
    return fit_table(table, options, intercept, cov, lags, use_t)


def fit_table(
    table: Table,
    options: Options,
    intercept: bool,
    cov: str,
    lags: int | None,
    use_t: bool | None = None,
) -> Fit:
    covariance_kind(cov, cov == "cluster")
    if cov != "HAC":
        check_lags(lags, cov, 0)
    fitted = Fitted(table.reduce(), options, intercept)
    kind = covariance_kind(cov, table.clustered)
    names, targets = table.place.names, table.place.targets
    if kind == "classical":
        return fitted.result(None, names, targets, use_t)
    backend, xp, count = fitted.sums.backend, fitted.sums.backend.xp, fitted.sums.count
    own_lags = None
    if kind == "HAC":
        check_lags(lags, kind, table.rows)
        with backend.session():
            # Newey and West's (1994) rule.
            own_lags = (4 * (count / 100) ** (2 / 9)).astype(xp.int64)
            own_lags = own_lags if lags is None else xp.full(len(count), int(lags))
    coef, whitener = fitted.answer.x, fitted.answer.whitener
    second = SecondPass(
        kind, options, intercept, coef, whitener, fitted.keys, own_lags, backend.name, fitted.units
    )
    return fitted.result(table.meat(second), names, targets, use_t)


def reduce_chunk(
    chunk: Chunk, place: Place, options: Options, device: str | None, plan: Plan | None = None
) -> tuple[Reduced, Plan | None]:
    if chunk.groups is None:
        return reduce(ChunkProblem(chunk, place, options, device), plan)

    def by_group(own: Chunk) -> Reduced:
        return reduce_groups(ChunkProblem(own, place, options, device), own.groups)

    return past_missing_labels(by_group, chunk, place, options, device), None


class _Read:
    def __init__(
        self,
        read: Callable[[], Iterable[Chunk]],
        place: Place,
        options: Options,
        device: str | None,
        cov: str,
    ) -> None:
        self.read, self.place, self.options, self.device = read, place, options, device
        self.cov, self.rows, self.clustered = cov, 0, False

    def _chunks(self) -> Iterator[tuple[Chunk, Place]]:
        row, labels, columns = 0, None, Columns()
        for number, chunk in enumerate(self.read()):
            own = (chunk.groups is None, len(chunk.clusters))
            if labels not in (None, own):
                raise InputError("Either every chunk has groups or clusters, or none has.")
            labels, self.clustered = own, bool(chunk.clusters)
            covariance_kind(self.cov, self.clustered)  # before a long pass, not after it
            columns, X, y, weights = columns.read(*chunk[:3])
            yield (
                chunk._replace(X=X, y=y, weights=weights),
                self.place._replace(first_row=row, number=number),
            )
            row += len(chunk.X)

    def reduce(self) -> Reduced:
        parts: list[Reduced] = []
        plan = None
        for chunk, place in self._chunks():
            found, plan = reduce_chunk(chunk, place, self.options, self.device, plan)
            # Adding parts of like size keeps the work near linear where each chunk has new groups.
            while parts and parts[-1].groups <= 2 * found.groups:
                found = parts.pop() + found
            parts.append(found)
            self.rows += len(chunk.X)
        if not parts:
            raise InputError("There are no rows to fit.")
        total = parts.pop()
        while parts:
            total = parts.pop() + total
        return total

    def meat(self, second: SecondPass) -> Meat:
        scores: Scores | None = None
        for chunk, place in self._chunks():
            found = second.scores(chunk, place, None if scores is None else scores.history)
            with second.backend.session():
                scores = found if scores is None else scores.plus(found)
        if scores is None or scores.rows != self.rows:
            raise InputError(CHANGED)
        return second.finish(scores)
