"""The arguments of the GPU's kernels. The host packs these tuples, and the compiler reads them.

Each kernel takes one job, by value. Addresses and steps are in bytes, and an address of 0 is none.
"""

from typing import Any, NamedTuple

from gpulsq.backend.protocol import Limits

WARP = 32
RESIDENT_WARPS = 8  # on a multiprocessor, if each thread may have all the registers that it can use
FLOAT64, FLOAT32, INT64, BYTE = range(4)  # what an array holds
# The flags by which one launch tells the next, or the host, that there is more to do.
RETRY, LEFT_OVER = range(2)
# Below its sums a team keeps two rows: the weighted total of each column, and these three numbers.
COUNT, WEIGHT, LOG_WEIGHTS = range(3)
TALLIES = 3
LABELS_BY_THREAD = 8


class Strided(NamedTuple):
    """An array of shape (members, rows, columns)."""

    address: int = 0
    member_step: int = 0
    row_step: int = 0
    column_step: int = 0
    kind: int = FLOAT64


class Batch(NamedTuple):
    """Problem p is span p % spans of the rows of member p // spans, in runs of targets."""

    a: Strided
    b: Strided
    weights: Strided
    rows: int
    columns: int  # with any column of ones
    targets: int
    problems: int
    spans: int
    runs: int
    run_targets: int
    order: int  # int64: the rows in the order that spans count them in
    edges: int  # int64: where each span starts, and the last ends
    window: int  # if not 0, span s is this many rows that end at row s


class Tree(NamedTuple):
    """Packed sums of chunks of rows, then of 2^fan_bits chunks, and so on.

    Level after level, each is (trees, nodes, entries), with a tree for each run of each member.
    """

    highs: int = 0
    lows: int = 0
    trees: int = 0
    chunk_rows: int = 1
    chunks: int = 0
    fan_bits: int = 0
    levels: int = 0
    entries: int = 0


class Offsets(NamedTuple):
    """Where a team's matrices lie in shared memory, and their pitches, in doubles."""

    team_size: int
    block_rows: int
    pitch: int  # of those with a column for each of A and b
    square_pitch: int  # of those with one for each of A
    rows_pitch: int
    bounds: int
    work: int
    sums: int
    rows: int
    left: int
    upper: int
    inverse: int


class Tallies(NamedTuple):
    """Where to leave what the rows that count add up to."""

    rows: Strided
    weight: Strided
    log_weights: Strided
    column_sums: Strided
    mean: Strided
    squares: Strided


class Outputs(NamedTuple):
    x: Strided
    rss: Strided
    right: Strided
    cond: Strided
    rank: Strided
    method: Strided
    all_right: Strided  # (problems, 1, runs)
    squares: Strided


class Unless(NamedTuple):
    """What spares a retry its work. By default nothing does."""

    retry: int = 0  # a flag, without which there is nothing to do
    all_right: int = 0  # a byte for each tree, with which that tree is not needed


class SumChunks(NamedTuple):
    """Fills chunks of a tree's first level, from rows that start at chunk `first_chunk`."""

    batch: Batch
    limits: Limits
    offsets: Offsets
    tree: Tree
    first_chunk: int
    chunks: int
    unless: Unless


class AddUp(NamedTuple):
    """From (trees, nodes, entries) to the sums of every `fan` nodes."""

    highs: int
    lows: int
    total_highs: int
    total_lows: int
    trees: int
    nodes: int
    fan: int
    entries: int
    unless: Unless


class Solve(NamedTuple):
    """Tries the precisions that `limits` names. If `again`, only where a launch before failed."""

    batch: Batch
    limits: Limits
    offsets: Offsets
    tree: Tree
    outputs: Outputs
    tallies: Tallies
    least_rows: int  # with fewer rows that count, a problem has no answer
    again: bool
    flags: int


class SolveTargets(NamedTuple):
    """One A, whose sums are in the tree, for many targets whose sums are given."""

    solve: Solve
    cross: Strided  # A'b, in parts to be added
    cross_parts: int
    squares: Strided  # b'b
    squares_parts: int
    chain: int  # the most terms that a part of A'b may have been summed from in one chain


class SumColumns(NamedTuple):
    """For each run of `run_rows` rows, the squares of the columns of one matrix."""

    matrix: Strided
    rows: int
    columns: int
    run_rows: int
    totals: int


class SumScores(NamedTuple):
    """`SumChunks` for whitened rows times their residuals, in runs of one target."""

    chunks: SumChunks
    coef: Strided
    whitener: Strided
    leverage_power: int  # the residual is divided by this power of the root of 1 - leverage
    leverage_margin: float
    flags: int  # LEFT_OVER is set by a leverage that is within the margin of one


class SumClusters(NamedTuple):
    """`SumChunks` for rows times their residuals, in runs of one target: d totals and a count."""

    chunks: SumChunks
    coef: Strided  # of each member


class FindErrors(NamedTuple):
    """From the packed sums of scores, their meat and its standard errors.

    RETRY is set by a lost rank, or by an error below `least_share` of the classical one.
    """

    sums: Strided  # (problems, targets, entries)
    factor: Strided
    whitener: Strided
    meat: int
    errors: Strided
    problems: int
    columns: int
    targets: int
    rank: int
    noise: Strided  # the variance of each target's
    least_share: float
    flags: int


class Checksum(NamedTuple):
    """Adds to two int64: a hash of each entry and its place, and the NaNs. Columns are finest."""

    array: Strided
    members: int
    rows: int
    columns: int
    total: int


class PackLabels(NamedTuple):
    """Each int64 label and its row as one integer, which sorts in half the time of the two."""

    labels: Strided
    rows: int
    row_bits: int
    packed: int
    too_large: int  # a flag


class FindEdges(NamedTuple):
    """From the sorted integers, their rows, and a byte for each: whether a group starts there."""

    packed: int
    rows: int
    row_bits: int
    order: int
    is_edge: int  # with one more for the end


# Each kernel, and the module that defines it.
KERNELS = {
    SumChunks: "summing.sum_chunks",
    AddUp: "summing.add_up",
    SumColumns: "summing.sum_columns",
    Solve: "solving.solve",
    SolveTargets: "solving.solve_targets",
    SumScores: "scores.sum_scores",
    SumClusters: "scores.sum_clusters",
    FindErrors: "scores.find_errors",
    Checksum: "scanning.checksum",
    PackLabels: "scanning.pack_labels",
    FindEdges: "scanning.find_edges",
}


def field_types(job: Any) -> list[type]:
    """Of a class of job, in the order in which a kernel takes them: int, float or bool."""
    if job in (int, float, bool):
        return [job]
    return [kind for part in job.__annotations__.values() for kind in field_types(part)]


def packed_entries(columns: int, targets: int) -> int:
    """Of packed sums: the upper triangle row by row, b'Wb, the columns' totals and the tallies."""
    triangle = columns * (columns + 1) // 2 + columns * targets
    return triangle + targets + (columns + targets) + TALLIES
