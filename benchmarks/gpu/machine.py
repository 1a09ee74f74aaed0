"""What the machine has, found before anything is tested or timed."""

import importlib.util
import time

from benchmarks import hardware
from benchmarks.gpu.child import Child
from benchmarks.gpu.worker import PROBE

NEEDED = ("scipy", "threadpoolctl", "llvmlite", "cupy")
NEEDED_BY_TESTS = ("pytest", "hypothesis", "mpmath")
BUILD_SECONDS, PROBE_SECONDS = 150, 120


def has(module):
    return importlib.util.find_spec(module) is not None


def has_all(modules, document):
    if missing := [name for name in modules if not has(name)]:
        remedy = "Install them, or bring their wheels and put them on PYTHONPATH."
        document.fail(f"this Python lacks {', '.join(missing)}", remedy)
    return not missing


def build_kernels(document, deadline):
    """Takes no time and needs no Numba if they were brought along. Otherwise, once for all."""
    start = time.monotonic()
    with Child(["gpulsq.backend.kernels.build"], document.log) as child:
        try:
            child.receive(min(deadline, start + BUILD_SECONDS))
            built = child.status() == 0
        except TimeoutError:
            built = False
    if built:
        document.note(f"Finding or building the kernels took {time.monotonic() - start:.0f} s.")
    else:
        remedy = (
            "Run `python -m gpulsq.backend.kernels.build` on a machine with Numba and the same "
            "architecture, and bring gpulsq/backend/kernels/built/ along."
        )
        document.fail("the kernels are not built", f"{child.last_output()}\n{remedy}")


def probe(document, deadline):
    """Describes the machine. Returns the card's rates, or None if there is no usable card."""
    deadline, rates = min(deadline, time.monotonic() + PROBE_SECONDS), None
    flags = ["--rehearse"] if document.rehearse else []
    with Child(["benchmarks.gpu.worker", PROBE, *flags], document.log) as child:
        try:
            while message := child.receive(deadline):
                document.note(_described(message))
                if "rates" in message:
                    rates = hardware.Rates(*message["rates"])
                if "first_call" in message and (warned := message["first_call"][1]):
                    document.fail("the first call warned", "\n".join(warned))
                if "uploads" in message:
                    return rates
            cause = child.last_output()
        except TimeoutError:
            cause = f"{child.last_output()}\nNo answer in time."
    if rates:
        document.fail("gpulsq's first calls", cause)
    else:
        document.fail("no usable GPU; to run without one, pass --rehearse", cause)
    return rates


def _described(message):
    match message:
        case {"card": card, "host": host}:
            return f"{card}\n{host}\n{hardware.versions()}"
        case {"rates": rates}:
            return str(hardware.Rates(*rates))
        case {"first_call": [seconds, _]}:
            return f"gpulsq's first call on the card took {seconds:.2g} s."
    ours, plain = (rate / 1e9 for rate in message["uploads"])
    return f"Uploads: {ours:.3g} GB/s through gpulsq, {plain:.3g} GB/s through `cupy.asarray`."
