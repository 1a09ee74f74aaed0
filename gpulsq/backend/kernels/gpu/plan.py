"""How a job is spread over a card: the size of a team, its shared memory, and the tree of sums.

All of it follows from the shapes and the kind of card, so the same call gives the same bits. The
constants are reasoned from the hardware's published limits. None was tuned on a card.
"""

import functools
from typing import Literal, NamedTuple

from gpulsq.backend.kernels.gpu.jobs import (
    RESIDENT_WARPS,
    TALLIES,
    WARP,
    Offsets,
    Tree,
    packed_entries,
)
from gpulsq.backend.kernels.outputs import WORK_ROWS
from gpulsq.backend.protocol import Limits
from gpulsq.thresholds import BLOCK_ROWS

RESERVED_BYTES = 1 << 10  # of shared memory, by the driver, for each block
WAVES = 4  # so that the last, partly filled round of warps is a small share of the time
# A team sums this many rows sooner than a tree can be launched, and more than the second never.
SHORT_ROWS, LONGEST_CHUNK = 1024, 4096
# Chunks hold at least this many times as many numbers as their sums, to bound the traffic.
# Each window sums about a chunk of rows itself, so theirs are shorter.
CHUNK_TO_SUMS, WINDOW_CHUNK_TO_SUMS = 22, 6
WINDOW_LEVELS, LEAST_FAN_BITS = 6, 2
# Past this the whitener would need `inverse`, which shares its place with the null vectors here.
MOST_COLUMNS = 64

Purpose = Literal["sum", "solve", "score"]


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # the most that a block may have
    workspace: int  # doubles that a tree may take

    @property
    def warp_bytes(self) -> int:
        """With this much each, shared memory holds as many warps as the registers do."""
        return self.shared_bytes // RESIDENT_WARPS - RESERVED_BYTES

    @property
    def warps(self) -> int:
        """As many as run at once."""
        return self.multiprocessors * RESIDENT_WARPS


class Needs(NamedTuple):
    """What decides how much shared memory a team takes."""

    purpose: Purpose
    columns: int
    targets: int
    block_rows: int
    doubled: bool
    weighted: bool
    whiten: bool

    @classmethod
    def of(cls, purpose: Purpose, columns: int, targets: int, rows: int, limits: Limits) -> "Needs":
        block_rows = min(BLOCK_ROWS, 1 << max(rows - 1, 0).bit_length())
        flags = (limits.doubled, limits.weighted, limits.whiten)
        return cls(purpose, columns, targets, block_rows, *flags)


class Team(NamedTuple):
    lanes: int
    offsets: Offsets

    @property
    def in_warp(self) -> int:
        return WARP // self.lanes

    @property
    def warp_bytes(self) -> int:
        return 8 * (1 + self.in_warp * self.offsets.team_size)


@functools.lru_cache(maxsize=1024)
def team_of(needs: Needs, lanes: int) -> Team:
    """Odd pitches spread a column over the banks of shared memory."""
    purpose, d, k, block_rows, doubled, weighted, whiten = needs
    pitch, square_pitch = max(d + k, TALLIES) | 1, d | 1
    rows_pitch = (d + k + 2) | 1  # with the weight and the row's address
    work = 2 * pitch
    sums = work + WORK_ROWS * pitch * (purpose == "solve")
    rows = sums + (d + 3) * pitch * (1 + doubled)
    left = end = rows + block_rows * rows_pitch
    if purpose == "score":  # the scores, then the whitener and the coefficients
        upper = left + block_rows * pitch
        end = upper + (d + 1) * square_pitch
    else:  # the factors take the place of the rows
        upper, end = rows, end + 2 * block_rows * pitch * (doubled and weighted)
    if purpose == "solve":
        null_and_whitener = 2 * (d + (d if whiten else 1)) * doubled
        end = max(end, upper + max(2 * d + 1, null_and_whitener) * square_pitch)
    size = end + (lanes - end) % 16  # so that neighbouring teams use neighbouring banks
    inverse = upper + (d + 1) * square_pitch
    places = (0, work, sums, rows, left, upper, inverse)
    return Team(lanes, Offsets(size, block_rows, pitch, square_pitch, rows_pitch, *places))


def team_for(needs: Needs, tasks: int, card: Card, least_in_warp: int = 1) -> Team:
    """The smallest that fits, which wastes the fewest lanes; larger while the card has room.

    To have `least_in_warp` teams in a warp, it gives up half of the warps that could be resident.
    """
    lanes = 1
    while lanes < WARP:
        team = team_of(needs, lanes)
        if team.in_warp <= least_in_warp:
            if team.warp_bytes <= 2 * card.warp_bytes:
                break
        elif team.warp_bytes <= card.warp_bytes and 2 * lanes * tasks > WARP * card.warps:
            break
        lanes *= 2
    return team_of(needs, lanes)


def fits(needs: Needs, card: Card) -> bool:
    return team_of(needs, WARP).warp_bytes <= card.shared_bytes


def most_columns(card: Card) -> int:
    """Up to which any options fit, with a few targets at a time."""
    worst = (Needs("solve", d, 4, BLOCK_ROWS, True, True, True) for d in range(MOST_COLUMNS, 0, -1))
    return next(needs.columns for needs in worst if fits(needs, card))


def run_of_targets(needs: Needs, card: Card) -> int:
    """How many targets a team takes at a time: all, or a power of two up to one for each lane."""
    targets = min(needs.targets, WARP)
    while not fits(needs._replace(targets=targets), card):
        targets = 1 << (targets - 1).bit_length() - 1
    return targets


def _whole_blocks(rows: int) -> int:
    return max(-(-rows // BLOCK_ROWS), 1) * BLOCK_ROWS


def _chunks(needs: Needs, trees: int, rows: int, chunk_rows: int) -> Tree:
    entries = packed_entries(needs.columns, needs.targets)
    return Tree(0, 0, trees, chunk_rows, -(-rows // chunk_rows), 0, 1, entries)


def _least_chunk(needs: Needs, ratio: int) -> int:
    return ratio * packed_entries(needs.columns, needs.targets) // (needs.columns + needs.targets)


def chunks_for(needs: Needs, trees: int, rows: int, most_rows: int, card: Card) -> Tree:
    """The first level of a tree that fills the card, with chunks of no more than `most_rows`."""
    teams = WAVES * card.warps * team_for(needs, trees * rows, card).in_warp
    filling = min(trees * rows // teams, LONGEST_CHUNK)
    in_workspace = 2 * trees * rows * packed_entries(needs.columns, needs.targets) // card.workspace
    wanted = max(filling, _least_chunk(needs, CHUNK_TO_SUMS), in_workspace)
    return _chunks(needs, trees, rows, max(min(_whole_blocks(wanted), most_rows), 1))


def with_levels(tree: Tree, levels: int, span: int) -> Tree:
    """With the least fan at which one more level would put `span` chunks in one node."""
    fan_bits = -(-max(span - 1, 1).bit_length() // levels)
    return tree._replace(levels=levels, fan_bits=fan_bits)


def to_one_node(tree: Tree) -> Tree:
    return tree if tree.chunks == 1 else with_levels(tree, 2, tree.chunks)._replace(levels=3)


def tree_for_windows(needs: Needs, trees: int, rows: int, window: int) -> Tree:
    """Every window adds up its own nodes, so the fan is small. The levels follow the window."""
    chunk_rows = _whole_blocks(_least_chunk(needs, WINDOW_CHUNK_TO_SUMS))
    span = window // chunk_rows
    if span < 2:
        return Tree()
    levels = WINDOW_LEVELS if window >= rows else span.bit_length() // LEAST_FAN_BITS
    tree = with_levels(_chunks(needs, trees, rows, chunk_rows), min(levels, WINDOW_LEVELS), span)
    return tree._replace(fan_bits=max(tree.fan_bits, LEAST_FAN_BITS))


def nodes_by_level(tree: Tree) -> list[int]:
    """Of one tree."""
    return [-(-tree.chunks >> level * tree.fan_bits) for level in range(tree.levels)]
