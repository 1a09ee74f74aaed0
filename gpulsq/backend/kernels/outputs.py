"""The four arrays in which a kernel leaves the results of m members with d columns and k targets.

x          (m, d, k)
by_target  (m, 2, k)  RSS and IS_RIGHT; with `Limits.whiten`, also B_TOTALS and B_SQUARES
facts      (m, FACTS, 1)
squares    (m, ..., d)  with `Limits.whiten`, a whitener and a null basis; below them any triangle

Column j of the null basis is written only if pivot j was lost, and then that column of the
whitener is zero.
"""

RSS, IS_RIGHT, B_TOTALS, B_SQUARES = range(4)
COND, RANK, METHOD, ALL_RIGHT, GAIN = range(5)
FACTS = 5

WORK_ROWS = 7  # of the matrix in which a kernel keeps a few numbers for each column
