"""Describes the card, or times contenders on cases: `worker probe`, `worker CASE CONTENDER ...`."""

import argparse
import importlib
import time
import warnings
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np

from benchmarks import hardware
from benchmarks.gpu import cases
from benchmarks.gpu.child import send
from benchmarks.measure import Outcome, measure, times

PROBE = "probe"
# These drive a card themselves, and so rehearse on the CPU.
OWN_DRIVER = ("torch", "jax")


def emulated_cupy():
    from tests import emulator

    machine = emulator.install()
    machine.check_uninitialised = machine.check_races = False  # the tests see to those
    import cupy

    def default_rng(seed):
        host = np.random.default_rng(seed)
        return SimpleNamespace(
            standard_normal=lambda *args, **kw: cupy.asarray(host.standard_normal(*args, **kw)),
            random=lambda shape: cupy.asarray(host.random(shape)),
        )

    # The emulator has neither cuRAND nor LU.
    cupy.random.default_rng = default_rng
    cupy.linalg.solve = lambda a, b: cupy.asarray(np.linalg.pinv(a.get()) @ b.get())
    return cupy


def first_call(cupy, wait):
    """It loads and checks the kernels, and warns if the array code has to stand in for them."""
    import gpulsq

    A = cupy.asarray(np.vander(np.arange(100.0), 3))
    start = time.perf_counter()
    with warnings.catch_warnings(record=True, action="always") as warned:
        gpulsq.solve(A, A[:, 0])
        wait()
    return time.perf_counter() - start, [str(each.message) for each in warned]


def upload_rates(cupy, wait, toy):
    """Bytes per second through gpulsq's pinned buffers, and through `cupy.asarray`."""
    from gpulsq.backend import devices

    host, backend = np.ones(2**10 if toy else 2**26), devices.cuda_backend(cupy.cuda.Device().id)
    with backend.session():
        uploads = (lambda: backend.load(host, host.dtype), lambda: cupy.asarray(host))
        for upload in uploads:
            upload()
        return [host.nbytes / min(times(run, 0.001 if toy else 0.5, wait)) for run in uploads]


def probe(cupy, wait, toy):
    send(card=hardware.describe_gpu(cupy), host=hardware.describe_cpu())
    send(rates=hardware.gpu_rates(cupy, wait, toy))
    send(first_call=first_call(cupy, wait))
    send(uploads=upload_rates(cupy, wait, toy))


def time_all(cupy, wait, jobs, toy):
    def release():
        wait()
        cupy.get_default_memory_pool().free_all_blocks()

    data, built = None, None
    for name, contender_name in jobs:
        case = cases.BY_NAME[name]
        contender = next(each for each in case.contenders if each.name == contender_name)
        if built != name:
            data, built = None, None
            release()
            try:
                xp = np if toy and contender.library in OWN_DRIVER else cupy
                data, built = case.build(*case.sizes(toy), xp=xp), name
            except MemoryError:
                send(outcome=asdict(Outcome(note="skipped: the data do not fit")))
                continue
        release()
        importlib.import_module(contender.library)  # slow, and no part of the case's time limit
        send(input_bytes=data.nbytes)
        send(outcome=asdict(measure(case, contender, data, 0.001 if toy else 0.3, wait)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="+")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if options.rehearse:
        cupy = emulated_cupy()
    else:
        import cupy

    # This waits for the whole device, and so for the other libraries' streams too.
    wait = cupy.cuda.Device().synchronize
    if options.words == [PROBE]:
        probe(cupy, wait, options.rehearse)
    else:
        jobs = zip(options.words[::2], options.words[1::2], strict=True)
        time_all(cupy, wait, jobs, options.rehearse)


if __name__ == "__main__":
    main()
