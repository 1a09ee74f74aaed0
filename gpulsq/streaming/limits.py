"""The thresholds that only streams need. Shares are of a column's squared norm."""

# Plain sums are kept if no eigenvalue of the scaled Gram matrix is below this, which bounds what
# they lose to Householder QR at about one digit.
LEAST_EIGENVALUE = 1 / 128
# A plan replaces a column by its residual if that is under this share; the margin lets it last.
LEAST_PIVOT = 1 / 32
# Keeps Cholesky going through dependent columns, so that its pivots point them out.
CHOLESKY_SHIFT = 1e-12
# rss loses the digits that it cancels: up to four, and a plan aims at three.
LEAST_RSS_SHARE, PLANNED_RSS_SHARE = 1e-4, 1e-3
# Columns are shifted once their squared means, in units of their variances, add up to this.
LARGEST_OFFSETS = 16.0
# Plain sums of a residual below this share are as good as doubled sums of its column.
NEGLIGIBLE_SHARE = 2.0**-60
# A residual below this share is an exact dependence. Between it and LEAST_RSS_SHARE, rounding the
# residual would cost x digits that doubled sums keep.
DEPENDENT_SHARE = 2.0**-84

# Up to this gain, Cholesky of the rounded sums gives a factor that is good to about 1e-12.
CHOLESKY_GAIN_LIMIT = 1e4
# Eigenvalues in double precision resolve this share of the largest, and in doubled precision this.
# The root of the second is an eighth of the smallest rank cutoff.
RESOLVED, RESOLVED_DOUBLED = 2.0**-50, 2.0**-96
# The trace of the inverse bounds the gain, but each well-conditioned column adds up to this to it.
TRACE_PER_COLUMN = 8.0
# The factor is good to kappa times roundoff or better, and each step gains that much.
REFINEMENT_STEPS = 2
# A target whose squares about its mean are below this share is a constant.
CONSTANT_SHARE = 2.0**-100
