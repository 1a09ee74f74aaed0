"""The GPU's passes that look at each entry once: checksums, and sorting rows into groups."""

from gpulsq.backend.kernels.gpu import instructions as gpu
from gpulsq.backend.kernels.gpu.arrays import address_in
from gpulsq.backend.kernels.gpu.jobs import (
    FLOAT32,
    LABELS_BY_THREAD,
    WARP,
    Checksum,
    FindEdges,
    PackLabels,
)
from gpulsq.backend.kernels.lanes import jitted

_WARP_BITS = WARP.bit_length() - 1
# Odd numbers whose bits have no pattern, below 2^63.
_SCATTER, _STIR = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D


@jitted
def _stirred(bits: int) -> int:
    bits = (bits ^ (bits >> 32 & 0xFFFFFFFF)) * _STIR
    return (bits ^ (bits >> 29 & 0x7FFFFFFFF)) * _SCATTER


def checksum(job: Checksum) -> None:
    """Sums of integers wrap around and do not round, so their order does not matter."""
    place, threads = gpu.block() * WARP + gpu.thread(), gpu.blocks() * WARP
    total = gaps = 0
    line, j = divmod(place, job.columns)
    member, i = divmod(line, job.rows)
    lines_on, columns_on = divmod(threads, job.columns)
    members_on, rows_on = divmod(lines_on, job.rows)
    while member < job.members:
        address = address_in(job.array, i, j) + member * job.array.member_step
        entry = gpu.read_single(address) if job.array.kind == FLOAT32 else gpu.read_double(address)
        total += _stirred(gpu.bits_of(entry) + place * _SCATTER)
        gaps += entry != entry
        place, member, i, j = place + threads, member + members_on, i + rows_on, j + columns_on
        if j >= job.columns:
            i, j = i + 1, j - job.columns
        if i >= job.rows:
            member, i = member + 1, i - job.rows
    for bit in range(_WARP_BITS):
        total += gpu.exchange_integer(total, 1 << bit)
        gaps += gpu.exchange_integer(gaps, 1 << bit)
    if gpu.thread() == 0:
        gpu.add_atomically(job.total, total)
        gpu.add_atomically(job.total + 8, gaps)


@jitted
def _own_rows(rows: int) -> range:
    first = gpu.block() * WARP * LABELS_BY_THREAD
    return range(first + gpu.thread(), min(first + WARP * LABELS_BY_THREAD, rows), WARP)


def pack_labels(job: PackLabels) -> None:
    for row in _own_rows(job.rows):
        label = gpu.read_integer(job.labels.address + row * job.labels.member_step)
        gpu.write_integer(job.packed + 8 * row, label << job.row_bits | row)
        if label << job.row_bits >> job.row_bits != label:
            gpu.write_integer(job.too_large, 1)


def find_edges(job: FindEdges) -> None:
    for at in _own_rows(job.rows):
        packed = gpu.read_integer(job.packed + 8 * at)
        before = gpu.read_integer(job.packed + 8 * at - 8) if at else ~packed
        gpu.write_integer(job.order + 8 * at, packed & (1 << job.row_bits) - 1)
        gpu.write_byte(job.is_edge + at, packed >> job.row_bits != before >> job.row_bits)
        if at == job.rows - 1:
            gpu.write_byte(job.is_edge + job.rows, 1)
