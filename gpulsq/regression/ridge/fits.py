"""The fits of one sample at several penalties.

One spectrum serves them all, but for those at which X is too ill-conditioned for it. Each of them
goes to the solver of `solve`, and so has its safeguards.
"""

import numpy as np

from gpulsq.backend.protocol import Array
from gpulsq.errors import InputError
from gpulsq.operand import Index
from gpulsq.problem import FLOAT64
from gpulsq.regression.ridge import scores, tall, wide
from gpulsq.regression.ridge.data import Sample
from gpulsq.regression.ridge.line import Line, Singular, from_solver
from gpulsq.regression.ridge.spectrum import Spectrum
from gpulsq.solvers import auto
from gpulsq.solvers.answer import Answer

# Next to the rank cutoff a leverage has about two digits. Above this, its row is refitted.
MOST_ROUGH_LEVERAGE = 0.5


class Fits:
    """Errors are weighted sums of squares, (penalties, k).

    Any `residuals`, (n, penalties, k), receives the weighted errors themselves.
    """

    def __init__(self, sample: Sample, alphas: np.ndarray, scored: bool = True) -> None:
        """Unless they will be `scored`, they serve only for `line`."""
        problem, self.xp = sample.problem, sample.backend.xp
        self.sample, self.alphas = sample, alphas
        # Rounding in float32 data counts as zero only where there is no penalty.
        plain, penalised = problem.cutoffs
        cutoffs = [penalised if alpha else plain for alpha in alphas.tolist()]
        only = float(alphas[0]) if len(alphas) == 1 and not scored else 0.0
        serving: list[Spectrum | None] = [None] * len(alphas)
        for cutoff in sorted(set(cutoffs)):
            own = sample
            if problem.options.ridge or cutoff != problem.cutoff:
                own = Sample(problem.variant(0.0, cutoff), sample.rows)
            is_tall = own.count > own.shape[2]
            spectrum = tall.decompose(own) if is_tall else wide.decompose(own, only)
            for at, suits in enumerate(spectrum.suits(alphas)):
                if suits and cutoffs[at] == cutoff:
                    serving[at] = spectrum
        # Each run of penalties has one spectrum, or is a single penalty for the solver.
        self.runs: list[tuple[slice, Spectrum | None]] = []
        for at, found in enumerate(serving):
            goes_on = at and found is not None and found is serving[at - 1]
            first = self.runs.pop()[0].start if goes_on else at
            self.runs.append((slice(first, at + 1), found))

    def held_out(self, test: Sample, residuals: Array | None = None) -> Array:
        """The errors on the rows of `test`."""
        sums = []
        for run, spectrum in self.runs:
            own = None if residuals is None else residuals[:, run]
            if spectrum is None:
                sums.append(_errors(test, self._by_solver(run)[1].x[0], None, own))
            else:
                sums.append(scores.held_out(spectrum, test, self.xp.asarray(self.alphas[run]), own))
        return sums[0] if len(sums) == 1 else self.xp.concatenate(sums)

    def leave_one_out(self, residuals: Array | None = None) -> Array:
        """The errors on the sample's own rows, each predicted from all the others."""
        sample, xp, sums = self.sample, self.xp, []
        if sample.count < 2:
            raise InputError("Leave-one-out needs two rows or more, but there is 1 sample.")
        for run, spectrum in self.runs:
            own = None if residuals is None else residuals[:, run]
            if spectrum is None:
                found, doubtful = _leave_one_out(sample, self._by_solver(run)[1], own)
            else:
                found, doubtful = scores.leave_one_out(spectrum, xp.asarray(self.alphas[run]), own)
            for row in doubtful.tolist():
                others = xp.arange(sample.count - 1)
                refit = Fits(sample.subset(others + (others >= row)), self.alphas[run])
                found += refit.held_out(sample.subset(xp.full(1, row)), own)
            sums.append(found)
        return sums[0] if len(sums) == 1 else xp.concatenate(sums)

    def line(self, chosen: Array) -> Line:
        """For one of the penalties, (1,), or one for each target, (k,), on the device."""
        xp, problem, targets = self.xp, self.sample.problem, self.sample.shape[3]
        if len(self.runs) == 1:
            return self._line(*self.runs[0], chosen, slice(0, targets))
        first, method = int(problem.intercept), 0
        coef = xp.empty((problem.columns - first, targets), problem.dtype)
        intercept = xp.zeros(targets, problem.dtype)
        for run, spectrum in self.runs:
            own = xp.asarray(self.alphas[run])
            inside = (chosen[:, None] == own).any(axis=1) | xp.zeros(targets, bool)
            if len(some := problem.backend.nonzero(inside)):
                line = self._line(run, spectrum, xp.where(inside, chosen, own[0]), some)
                assert line.intercept is not None
                coef[:, some], intercept[some] = line.coef[:, some], line.intercept[some]
                method = max(method, line.method)
        return Line(coef, intercept, method)

    def _line(self, run: slice, spectrum: Spectrum | None, chosen: Array, targets: Index) -> Line:
        """Only these targets need be right."""
        problem = self.sample.problem
        first = int(problem.intercept)
        if spectrum is not None:
            exact = wide.for_coefficients(spectrum)
            if exact is not spectrum and not all(exact.suits(self.alphas[run])):
                exact = spectrum
            values = exact.values[first:]
            return Line(*exact.solve(chosen), exact.method, Singular(len(values), values))
        sample, answer = self._by_solver(run, targets)
        line = from_solver(answer, (answer.whitener, answer.null), first, sample.system())
        assert line is not None
        level = self.xp.zeros(line.coef.shape[1]) if line.intercept is None else line.intercept
        return line._replace(
            coef=line.coef.astype(problem.dtype), intercept=level.astype(problem.dtype)
        )

    def _by_solver(self, run: slice, targets: Index | None = None) -> tuple[Sample, Answer]:
        alpha, problem = float(self.alphas[run.start]), self.sample.problem
        problem = problem.variant(alpha, problem.cutoffs[alpha > 0])
        problem.dtype = FLOAT64  # errors need the unrounded coefficients
        sample = Sample(problem, self.sample.rows)
        system, answer = sample.system(), Answer(problem, 1, sample.shape[3])
        answer.x[...] = 0
        auto.solve(system if targets is None else system.with_targets(targets), answer)
        return sample, answer


def _errors(scored: Sample, x: Array, factors: Array | None, residuals: Array | None) -> Array:
    """(1, k), for x with any intercept first. `factors`, (rows,), multiply the errors."""
    system = scored.system()

    def work(rows: slice) -> tuple[Array]:
        a, y = system.weighted(rows)
        errors = y - a @ x if factors is None else (y - a @ x) * factors[rows, None]
        if residuals is not None:
            residuals[scored.numbers(rows), 0] = errors[0]
        return (scored.backend.squares(errors),)

    return system.total(work)[0]


def _leave_one_out(sample: Sample, answer: Answer, residuals: Array | None) -> tuple[Array, Array]:
    """As `scores.leave_one_out`, from the solver's answer."""
    backend, xp, design = sample.backend, sample.backend.xp, sample.system().without_targets()

    def leverages_of(rows: slice) -> Array:
        return backend.squares((design.weighted(rows)[0] @ answer.whitener).swapaxes(1, 2))[0]

    leverages = xp.concatenate(backend.each(leverages_of, design.row_runs()))
    sound = leverages <= MOST_ROUGH_LEVERAGE
    factors = xp.where(sound, 1 / (1 - leverages), 0.0)
    return _errors(sample, answer.x[0], factors, residuals), backend.nonzero(~sound)
