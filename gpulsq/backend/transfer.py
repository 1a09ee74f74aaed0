"""Host arrays reach a card through a ring of pinned buffers, on a stream of their own."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpulsq.backend.cpu import CPU
from gpulsq.backend.protocol import Array

# One slot is being filled and one copied; the others let copies run ahead of a long computation.
SLOTS = 6
# One core cannot fill a buffer as fast as the bus empties it, so threads share it in such pieces.
FILL_BYTES = 4 << 20


def distinct(array: Array) -> Array:
    """A view in which each broadcast axis has length one."""
    strides = [array.strides]
    if isinstance(array, np.ma.MaskedArray) and array.mask is not np.ma.nomask:
        strides.append(array.mask.strides)
    keep = (slice(None) if any(axis) else slice(1) for axis in zip(*strides, strict=True))
    return array[(*keep, ...)]


def densely(xp: Any, array: Array, to_c_order: Callable[[Array], Array]) -> Array:
    """`array` without gaps in memory, but with its order of axes and its broadcast axes kept.

    So copies run along memory, and a block has one layout whether it was streamed or resident.
    """
    compact = distinct(array)
    order = sorted(range(array.ndim), key=lambda axis: -abs(compact.strides[axis]))
    back = sorted(range(array.ndim), key=order.__getitem__)
    dense = to_c_order(compact.transpose(order)).transpose(back)
    return dense if dense.shape == array.shape else xp.broadcast_to(dense, array.shape)


def wire_type(host: Array) -> np.dtype[Any]:
    """The type in which `host` travels: its own if a card has it, one with a NaN if masked."""
    char = host.dtype.char
    if char in "gG":
        return np.dtype(np.float64 if char == "g" else np.complex128)
    if isinstance(host, np.ma.MaskedArray) and host.dtype.kind not in "fc":
        return np.dtype(np.float64)
    return np.dtype(char)


def _runs(shape: tuple[int, ...], most: int) -> Iterator[tuple[Any, ...]]:
    """Indices that cut a C-ordered array into contiguous runs of at most `most` elements."""
    inner = 1
    for axis in reversed(range(len(shape))):
        if inner * shape[axis] > most:
            step = most // inner
            for outer in np.ndindex(shape[:axis]):
                for start in range(0, shape[axis], step):
                    yield (*outer, slice(start, start + step))
            return
        inner *= shape[axis]
    yield (...,)


def _fill(pinned: np.ndarray, host: Array) -> None:
    def fill(run: tuple[Any, ...]) -> None:
        np.copyto(pinned[run], np.ma.getdata(host[run]), casting="unsafe")
        if np.ma.getmask(host) is not np.ma.nomask:
            np.copyto(pinned[run], np.nan, where=host.mask[run])

    if pinned.nbytes <= FILL_BYTES:
        fill((...,))
    else:
        with CPU.session():
            CPU.each(fill, list(_runs(pinned.shape, FILL_BYTES // pinned.itemsize)))


@dataclass
class _Slot:
    copied: Any  # event: `staged` holds the data, and `pinned` may be refilled
    consumed: Any  # event: the caller's stream has read `staged`
    pinned: Any = None
    staged: Array = None


class Uploader:
    """Use it with its card current. Buffers grow on demand, up to `slot_bytes`, and are kept.

    A copy lands in a buffer of the ring, and the caller's stream casts it into an array of its own.
    Copying into that array directly would have to wait for all the work queued so far, which may
    still be using the same memory from CuPy's pool.
    """

    def __init__(self, cupy: Any, cupyx: Any, slot_bytes: int) -> None:
        self._cupy, self._cupyx, self.slot_bytes = cupy, cupyx, slot_bytes
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._lock = threading.Lock()
        event = cupy.cuda.Event
        self._slots = [
            _Slot(event(disable_timing=True), event(disable_timing=True)) for _ in range(SLOTS)
        ]

    def upload(self, host: Array, dtype: np.dtype[Any]) -> Array:
        """`host` as a C-ordered device array that is ready for the current stream."""
        result = self._cupy.empty(host.shape, dtype)
        if result.size:
            wire = wire_type(host)
            for run in _runs(host.shape, self.slot_bytes // wire.itemsize):
                with self._lock:
                    self._send(host[run], wire, result[run])
        return result

    def _send(self, host: Array, wire: np.dtype[Any], target: Array) -> None:
        slot = self._slots[0]
        self._slots = [*self._slots[1:], slot]
        slot.copied.synchronize()  # only for this slot's last copy, a whole turn of the ring ago
        self._stream.wait_event(slot.consumed)
        size = host.size * wire.itemsize
        if slot.staged is None or slot.staged.size < size:
            capacity = 1 << (size - 1).bit_length()
            pinned = self._cupyx.empty_pinned(capacity, np.uint8)
            with self._stream:  # from this stream's pool, which the caller's work never touches
                slot.pinned, slot.staged = pinned, self._cupy.empty(capacity, np.uint8)
        pinned = slot.pinned[:size].view(wire).reshape(host.shape)
        staged = slot.staged[:size].view(wire).reshape(host.shape)
        _fill(pinned, host)
        stream = self._cupy.cuda.get_current_stream()
        try:
            staged.set(pinned, stream=self._stream)
        finally:  # so that an interrupted call leaves the slot safe to use again
            slot.copied.record(self._stream)
        stream.wait_event(slot.copied)
        try:
            self._cupy.copyto(target, staged, casting="unsafe")
        finally:
            slot.consumed.record(stream)
