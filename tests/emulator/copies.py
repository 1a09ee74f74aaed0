"""Copies to, from and on the cards, and memset."""

import numpy as np

from tests.emulator import device
from tests.emulator.errors import AddressError, RaceError, UninitialisedError
from tests.emulator.machine import Launch, Machine
from tests.emulator.memory import host_bytes, is_device_address
from tests.emulator.streams import Stream

POISON = 0xFF


def copy(machine: Machine, target: int, source: int, size: int, stream: Stream) -> None:
    if not size:
        return
    if not is_device_address(source):
        _upload(machine, target, source, size, stream)
    elif not is_device_address(target):
        _download(machine, target, source, size, stream)
    else:
        _copy_on_cards(machine, target, source, size, stream)


def _upload(machine: Machine, target: int, source: int, size: int, stream: Stream) -> None:
    allocation = machine.heap.find("upload", target, size)
    machine.queue("upload", stream, writes=[allocation])
    allocation.bytes(target, size)[:] = host_bytes(source, size)
    device.native().ptx_visit(target, size, True)
    machine.uploads += 1
    machine.uploaded_bytes += size

    pinned = machine.pinned.find(source, size)
    if pinned is None:
        machine.pageable_uploads += 1
        return
    sent = pinned.copy()

    def check_unchanged() -> None:
        if not np.array_equal(pinned, sent):
            raise RaceError("a pinned buffer was overwritten before its copy was known to be done")

    machine.timeline.when_finished(stream, check_unchanged)


def _download(machine: Machine, target: int, source: int, size: int, stream: Stream) -> None:
    allocation = machine.heap.find("download", source, size)
    machine.queue("download", stream, reads=[allocation])
    if machine.check_uninitialised and not device.native().ptx_visit(source, size, False):
        raise UninitialisedError("download: a read of uninitialised global memory")
    stream.last_download = stream.clock[stream]
    machine.waits += 1
    machine.downloads += 1
    machine.downloaded_bytes += size

    pinned = machine.pinned.find(target, size)
    if pinned is None:  # the call returns only when the copy is done
        host_bytes(target, size)[:] = allocation.bytes(source, size)
        machine.timeline.finish(stream.clock)
    else:  # the data arrive when the host has waited for them
        arriving = allocation.bytes(source, size).copy()
        pinned[:] = POISON
        machine.timeline.when_finished(stream, lambda: np.copyto(pinned, arriving))


def _copy_on_cards(machine: Machine, target: int, source: int, size: int, stream: Stream) -> None:
    written, read = (machine.heap.find("memcpy", address, size) for address in (target, source))
    if 0 < abs(target - source) < size:
        raise AddressError("memcpy: the source and the target overlap")
    machine.queue("memcpy", stream, [read], [written])  # which may cross from one card to another
    machine.history.append(Launch("memcpy", 2 * size))
    if target != source:
        written.bytes(target, size)[:] = read.bytes(source, size)
        device.native().ptx_copy_initialised(target, source, size)


def fill(machine: Machine, address: int, value: int, size: int, stream: Stream) -> None:
    allocation = machine.heap.find("memset", address, size)
    machine.launch(Launch("memset", size), stream, writes=[allocation])
    allocation.bytes(address, size)[:] = value & 0xFF
    device.native().ptx_visit(address, size, True)
