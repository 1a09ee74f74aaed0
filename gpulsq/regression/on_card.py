"""Robust covariances from a card's kernels. Each function gives None where they do not serve."""

from gpulsq.backend.protocol import Array, CardKernels, RobustErrors, RowSets, Sandwich, Workload
from gpulsq.batch.labels import group_rows
from gpulsq.problem import Problem
from gpulsq.regression.clusters import ClusterTotals, Part
from gpulsq.regression.estimates import Estimates
from gpulsq.regression.model import ROBUST_SHARE
from gpulsq.regression.sandwich import LEVERAGE_MARGIN, SandwichSums, small_sample_factor
from gpulsq.solvers import on_card

LEVERAGE_POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}
# Every group gets as many teams as the longest needs. Past this many times the mean, most are idle.
MOST_SKEW = 256


def _kernels_and_workload(problem: Problem, sets: RowSets) -> tuple[CardKernels, Workload] | None:
    if sets.edges is not None and sets.longest * (len(sets.edges) - 1) > MOST_SKEW * problem.rows:
        return None
    kernels = on_card.kernels_for(problem) if problem.source.shape[3] else None
    workload = on_card.workload_of(problem, sets) if kernels else None
    return (kernels, workload) if kernels and workload else None


def robust_errors(problem: Problem, sets: RowSets, e: Estimates, kind: str) -> RobustErrors | None:
    square = e.whitener.shape[2] == problem.columns  # a wide fit's is not
    if not (square and kind in LEVERAGE_POWERS):
        return None
    if not (found := _kernels_and_workload(problem, sets)):
        return None
    kernels, workload = found
    sandwich = Sandwich(
        coef=e.coef,
        whitener=e.whitener,
        factor=small_sample_factor(kind, e.nobs, e.usable_df),
        leverage_power=LEVERAGE_POWERS[kind],
        leverage_margin=LEVERAGE_MARGIN,
        rank=e.rank,
        sigma2=e.sigma2,
        least_share=ROBUST_SHARE,
    )
    return kernels.robust_errors(workload, on_card.limits_of(problem, sets), sandwich)


def cluster_sums(problem: Problem, codes: tuple[Array, ...], coef: Array) -> SandwichSums | None:
    """For whole members and all their targets. `codes` number each row's cluster, in each way."""
    if not on_card.kernels_for(problem):
        return None
    if len(codes) == 2:  # the cells of their table are a third way
        codes += (codes[0] * problem.rows + codes[1],)
    ways = []
    for way in codes:
        grouping = group_rows(way, problem.rows, problem.backend, "cluster")
        if not (found := _kernels_and_workload(problem, grouping.sets)):
            return None
        kernels, workload = found
        totals = kernels.cluster_totals(workload, on_card.limits_of(problem), coef)
        ways.append(ClusterTotals((Part((grouping.keys,), totals),)))
    return SandwichSums("cluster", ways=tuple(ways))
