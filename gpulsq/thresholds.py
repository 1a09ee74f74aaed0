"""Every numerical threshold, and the error model that decides how much work a problem gets.

Sizes are measured with A's columns scaled to unit norm. `gain` is the norm of (A'A)^-1 in those
units, about kappa squared. The functions take floats, arrays or a kernel's values alike.
"""

from typing import Any

UNIT_ROUNDOFF = 2.0**-53

# The accuracy promised for x, and the largest kappa that it is promised for.
TOLERANCE = {"double": 1e-11, "single": 1e-6}
PROMISED_KAPPA = {"double": 1e10, "single": 1e5}
# `precise=True`: so far below the rounding of x that its smallest entries are right too.
PRECISE_TOLERANCE = 1e-22
# Where x is refined, entries down to this share of |D x| meet the tolerance each on its own.
SMALLEST_ENTRY_SHARE = 1e-6
# So few targets are refined together, needed or not: their bits then depend on no other's data.
FEW_TARGETS = 4
# On an A of up to this many numbers that is cheap, so there a small entry alone calls for it.
EACH_ENTRY_ELEMENTS = 2048
# Rounding x to single precision uses some of the tolerance.
SINGLE_MARGIN = 0.5
# rss is taken from the sums when that is this many times the tolerance or better.
RSS_SLACK = 10.0

# Rounding errors of a long sum, in units of roundoff. Equal terms all round the same way, which
# gave up to about 50 in a BLAS's runs of 256 to 512 rows; terms of mixed sign give about 1.
GRAM_ROUNDING = 64.0 * UNIT_ROUNDOFF
RESIDUAL_ROUNDING = 8.0 * UNIT_ROUNDOFF

# A singular Gram matrix shows a gain of 1 / GRAM_ROUNDING or more; this stays 30 times below.
NORMAL_GAIN_LIMIT = 4e12
# Eigenvalues of the Gram matrix below this share of the largest may be rounding alone.
GRAM_NOISE = 4 * GRAM_ROUNDING
# One shifted Cholesky QR is as good as Householder's up to a kappa of about 1 / GRAM_NOISE.
CHOLESKY_QR_KAPPA_LIMIT = 1e11
# Refinement from a QR gains a factor of about eps kappa a step, and so needs that well below one.
REFINABLE_GAIN_LIMIT = (8 * RESIDUAL_ROUNDING) ** -2
# Steps of the power method. They bring kappa within a factor of about two.
POWER_STEPS = 3
# The estimate of kappa is a lower bound; decisions take it to be this much too small.
KAPPA_MARGIN = 4.0
# Up to this gain, what is computed from the Gram matrix alone is good to about 1e-13.
GRAM_ALONE_GAIN_LIMIT = 1e3
# Up to this gain, A P in double precision is good to about 1e-11.
PLAIN_PRODUCT_GAIN_LIMIT = 1e10
# Where |D x| is more than this times |b|, an rss in double precision has lost too many digits.
PLAIN_RESIDUAL_GROWTH = 1e3
# No coefficient of a dependence that is above this share of the whole is taken for noise.
DEPENDENCE_NOISE_LIMIT = 1e-3

SINGLE_EPS = 2.0**-23
# Rounding x to single precision moves A x by a fifth of eps |D x|: by 2% of |b| at this gain.
SINGLE_FIT_GAIN_LIMIT = (0.1 / SINGLE_EPS) ** 2
# Along a scaled singular value below this, that rounding undoes many times what x would fit.
# It is well below what rounding the data leaves of a zero, which is a fifth of eps.
SINGLE_X_FLOOR = SINGLE_EPS / 32

# From this order, the eigenvalues of R'R take half the time of R's singular values.
EIGENVALUE_ORDER = 24

# In doubled precision, a pivot below this share of its column's squared norm is rounding alone.
# Its root is a third of the smallest rank cutoff.
LOST_PIVOT = 2.0**-93
LEAST_TARGETS_IN_RUN, TARGETS_PER_COLUMN = 240, 4  # see `targets_in_run`
# A kernel sums this many rows at a time and adds up those sums; more, if the sums outgrow a cache.
BLOCK_ROWS, WIDE_BLOCK_ROWS, WIDE_COLUMNS = 32, 96, 160

# Squared norms between these can be multiplied, divided and split without leaving the range.
SMALLEST_SQUARE = 2.0**-400
LARGEST_SQUARE = 2.0**400

# Entries between this and its inverse keep a weighted square between those two.
SMALLEST_ENTRY = 2.0**-125

# The precisions of a refinement pass, in bits beyond double.
EXTRA_BITS = (0, 16, 32, 53)
# Next to the rank cutoff a step gains about one digit, and may start 12 digits away.
REFINEMENT_STEP_LIMIT = 30


def factorization_noise(columns: int) -> float:
    """What factoring may leave of a zero singular value, as a share of the largest."""
    return max(128, columns) * 2 * UNIT_ROUNDOFF


def rank_cutoff(columns: int, input_eps: float) -> float:
    """Scaled singular values up to this count as zero, whatever n and the largest of them are.

    Rounding the data moves each unit column by at most half of `input_eps`, and so no singular
    value by more than the first term. The largest singular value is at least one.
    """
    return max(input_eps / 2 * columns**0.5, factorization_noise(columns))


def tolerance(single: bool) -> float:
    """The error allowed in x before it is rounded to the result's type."""
    return TOLERANCE["single"] * SINGLE_MARGIN if single else TOLERANCE["double"]


def targets_in_run(columns: int) -> int:
    """A kernel takes at least this many at a time, since each run forms A'A for itself."""
    return max(LEAST_TARGETS_IN_RUN, TARGETS_PER_COLUMN * columns)


def block_rows(columns: int) -> int:
    return BLOCK_ROWS if columns < WIDE_COLUMNS else WIDE_BLOCK_ROWS


def rounding_of_sums(rows: int, columns: int, doubled: bool) -> float:
    """The errors of a kernel's running sum over `rows`, in units of GRAM_ROUNDING.

    An anchored sum errs by up to about the square of its length, in units of roundoff squared.
    """
    block = block_rows(columns)
    if doubled:
        return (block / 8 + rows / block / 32 + columns / 64) * UNIT_ROUNDOFF
    return max(1.0, rows / block / 256)


def cross_share(rows: int, columns: int, doubled: bool) -> float:
    """How much of `rounding_of_sums` A'b may have, which is less for a short sum.

    A run of equal terms errs by a quarter of a roundoff for each, and so do the runs' sums.
    """
    if doubled:
        return RESIDUAL_ROUNDING / GRAM_ROUNDING
    block = block_rows(columns)
    return min(1.0, (block + rows / block) / 256)


def rough_gain_limit(tolerance: float) -> float:
    """Past this, a lost rank repays d^3 work on a closer gain. Doubled sums allow 3000 times it."""
    return 1e10 * tolerance / UNIT_ROUNDOFF


def dependence_noise(spread: Any, misfit: Any, whole: Any) -> Any:
    """Four standard errors of a coefficient in a null vector of norm `whole`."""
    return 4 * spread * (misfit + RESIDUAL_ROUNDING * whole)


def step_error(gain: Any, step: Any, residual: Any) -> Any:
    """The error in x after a step of norm `step` from the normal equations of `residual`."""
    return gain * (step + residual) * GRAM_ROUNDING


def pass_noise(gain: Any, size: Any, b_norm: Any, residual: Any) -> Any:
    """The error in an x of norm `size` from the rounding in one double-precision refinement."""
    return gain**0.5 * (b_norm + size) * RESIDUAL_ROUNDING + gain * residual * GRAM_ROUNDING


def rss_error(step: Any, fitted_step: Any, residual: Any) -> Any:
    """The error in an rss found by taking what a step explains from the rss before it."""
    return (residual + step) * (residual + fitted_step) * RESIDUAL_ROUNDING
