"""The SVD of the small factor: it decides the rank, and solves whatever the other routes cannot."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpulsq import thresholds
from gpulsq.backend.protocol import Array, Backend
from gpulsq.operand import Index
from gpulsq.problem import Problem
from gpulsq.result import Method
from gpulsq.solvers import dependence, normal, qr
from gpulsq.solvers.dependence import take_columns, take_rows
from gpulsq.solvers.factorization import Factorization, Part, measured
from gpulsq.solvers.normal import Gram
from gpulsq.solvers.system import Moments, System

SAMPLE_ROWS_PER_COLUMN = 4


def rank_floor(problem: Problem, largest: Array) -> Array:
    """The rank rule: with unit columns, singular values up to this count as zero."""
    noise = thresholds.factorization_noise(problem.columns) * largest
    return problem.backend.xp.maximum(noise, problem.cutoff)


def numerical_rank(problem: Problem, values: Array) -> Array:
    """From the descending singular values, (m, d), for unit columns."""
    return (values > rank_floor(problem, values[:, :1])).sum(axis=1)


def _count_above(values: Array, share: float) -> Array:
    """How many descending values exceed this share of the largest."""
    return (values > share * values[:, :1]).sum(axis=1)


def ranks(system: System, upper: Array) -> Array:
    """The ranks that `factor` would find."""
    singular_values, rcond = system.backend.singular_values, system.problem.options.rcond
    found = numerical_rank(system.problem, singular_values(upper / system.norms[:, None, :]))
    if rcond is None:
        return found
    own = _count_above(singular_values(upper * _relative_units(system)[:, None, :]), rcond)
    return system.backend.xp.minimum(found, own)


def _relative_units(system: System) -> Array:
    """What takes the columns back to the user's units, but for a common factor."""
    if system.a_scale is None:
        return system.backend.xp.ones_like(system.norms)
    return system.a_scale.min(axis=1, keepdims=True) / system.a_scale


def factor(system: System, upper: Array) -> Iterator[Part]:
    """Every member, from a matrix `upper` with the same A'A. There is one part for each rank."""
    backend, xp = system.backend, system.backend.xp
    _, values, rows = backend.svd(upper / system.norms[:, None, :])
    ranks = numerical_rank(system.problem, values)
    rcond = system.problem.options.rcond
    if rcond is not None:
        # NumPy's meaning: the singular values of A as it stands, whatever its units.
        units = _relative_units(system)
        _, own_values, own_rows = backend.svd(upper * units[:, None, :])
        own_ranks = _count_above(own_values, rcond)
        truncated = own_ranks < ranks
        for rank, members in _by_rank(backend, xp.where(truncated, own_ranks, -1)):
            some = system.select(members)
            basis = own_rows[members, :rank].conj().swapaxes(1, 2) * units[members][:, :, None]
            yield Part(some, _within(some, upper[members], basis))
        ranks = xp.where(truncated, -1, ranks)

    for rank, members in _by_rank(backend, ranks):
        some, vectors = system.select(members), rows[members].conj().swapaxes(1, 2)
        yield Part(some, _of_rank(some, rank, upper[members], values[members], vectors))


def _of_rank(
    system: System, rank: int, upper: Array, values: Array, vectors: Array
) -> Factorization:
    backend, xp = system.backend, system.backend.xp
    if rank == system.shape[2]:
        inverse = vectors / values[:, None, :] / system.norms[:, :, None]
        found = measured(backend, Method.SVD, inverse, system.norms, values[:, 0] ** 2, False)
        return replace(found, cond=values[:, 0] / values[:, -1])
    if rank == 0:
        return _within(system, upper, vectors[:, :, :0])
    noise = thresholds.GRAM_ROUNDING * values[:, 0] + values[:, rank : rank + 1].sum(axis=1)
    split = dependence.split_columns(system, vectors, rank, 4 * noise / values[:, rank - 1])
    triangle = backend.qr_upper(take_columns(upper, split.basic, xp))
    basics = qr.from_triangle(system, triangle, take_columns(system.norms, split.basic, xp))
    basis, null, _ = dependence.row_space(system, split, basics)
    found = _within(system, upper, basis)
    # With no gap at the cutoff, the shortest x in the user's units may lie so far along directions
    # that are only nearly null that nothing of the fit survives. Unit columns then decide.
    hopeless = ~(found.gain <= thresholds.REFINABLE_GAIN_LIMIT)
    if system.problem.real_dtype == np.float32:
        gain = backend.squares(found.matrix() * system.norms[:, :, None]).sum(axis=1)
        unavoidable = thresholds.KAPPA_MARGIN * (values[:, :rank] ** -2).sum(axis=1)
        hopeless |= gain > xp.maximum(unavoidable, thresholds.SINGLE_FIT_GAIN_LIMIT)
    if hopeless.any():
        for_unit_columns = vectors[:, :, :rank] / system.norms[:, :, None]
        found = _within(system, upper, xp.where(hopeless[:, None, None], for_unit_columns, basis))
    return replace(found, cond=values[:, 0] / values[:, rank - 1], null=null)


def _within(system: System, upper: Array, basis: Array) -> Factorization:
    if basis.shape[2] == 0:
        return of_rank_zero(system, basis.dtype)
    basis = dependence.unit_basis(system, basis)
    return replace(qr.factor_within(system, upper, basis), method=Method.SVD)


def of_rank_zero(system: System, dtype: np.dtype) -> Factorization:
    xp, (members, _, columns, _) = system.backend.xp, system.shape
    inverse, basis = xp.zeros((members, 0, 0), dtype), xp.zeros((members, columns, 0), dtype)
    return Factorization(Method.SVD, inverse, xp.zeros(members), xp.ones(members), basis)


def factor_from_gram(system: System, gram: Gram) -> Iterator[tuple[Index, Factorization]]:
    """The members whose dependence is exact and whose other directions are well conditioned.

    The Gram matrix cannot tell a zero singular value from one of 1e-7, so each dependence that it
    suggests is confirmed on the rows. That costs far less than their QR.
    """
    backend, xp, cutoff = system.backend, system.backend.xp, system.problem.cutoff
    values, vectors = (part[..., ::-1] for part in backend.eigh(gram.matrix))
    ranks = _count_above(values, max(thresholds.GRAM_NOISE, cutoff**2))
    floor = rank_floor(system.problem, xp.sqrt(values[:, :1]))
    clear = ranks == _count_above(values, 1 / thresholds.NORMAL_GAIN_LIMIT)
    candidate = clear & (ranks > 0) & (ranks < system.shape[2])
    sample = SAMPLE_ROWS_PER_COLUMN * system.shape[2]
    if system.shape[1] >= 64 * sample:
        # Singular values only grow with more rows, so a few rows can save a pass over all.
        rows = system.without_targets().weighted(slice(0, sample))[0] / system.norms[:, None, :]
        seen = backend.singular_values(rows) > floor
        candidate &= seen.sum(axis=1) <= ranks
    for rank, members in _by_rank(backend, xp.where(candidate, ranks, -1)):
        some, own, largest = system.select(members), gram.select(members), values[members, 0]
        kept = values[members, rank - 1]
        noise = (thresholds.GRAM_NOISE + cutoff) * largest / kept
        split = dependence.split_columns(some, vectors[members], rank, noise)
        square = take_columns(take_rows(own.matrix, split.basic, xp), split.basic, xp)
        norms = take_columns(some.norms, split.basic, xp)
        basics, usable = normal.cholesky(backend, Gram(square, own.largest), norms)
        norms = take_columns(some.norms, split.dependent, xp)
        cross = take_columns(own.matrix, split.dependent, xp) * some.norms[:, :, None]
        cross = xp.where(usable[:, None, None], cross * norms[:, None, :], xp.nan)
        basis, null, left_out = dependence.row_space(some, split, basics, Moments(cross, norms**2))
        factorization, usable = normal.factor_within(some, own, basis)
        confirmed = backend.nonzero(usable & (left_out <= floor[members, 0]))
        if len(confirmed):
            found = replace(factorization, cond=xp.sqrt(largest / kept), null=null)
            yield members[confirmed], found.select(confirmed)


def _by_rank(backend: Backend, ranks: Array) -> Iterator[tuple[int, Array]]:
    """Members of equal rank, so that their arrays have one shape. Negative ranks are left out."""
    counts = backend.to_host(backend.xp.bincount(ranks + 1))
    for rank in np.flatnonzero(counts[1:]).tolist():
        yield rank, backend.nonzero(ranks == rank)
