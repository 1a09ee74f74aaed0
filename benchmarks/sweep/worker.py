"""Contenders run in another process, so that one too slow or too large stops only itself."""

import functools
import multiprocessing
import os
import resource
import signal
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

from benchmarks import hardware
from benchmarks.measure import measure, workspace
from benchmarks.sweep.features import feature_of


class StoppedError(Exception):
    pass


class Worker:
    """The process starts when it is first needed, and again after it has been stopped."""

    def __init__(self, options):
        self.options, self.pool, self.pid = options, None, None

    def __call__(self, function, *arguments, seconds=None):
        if self.pool is None:
            self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self.pid = self.pool.submit(_start, self.options).result()
        try:
            return self.pool.submit(function, self.options, *arguments).result(seconds)
        except (TimeoutError, BrokenProcessPool, MemoryError) as error:
            self.close()
            why = f"over {seconds} s" if isinstance(error, TimeoutError) else "memory, or a crash"
            raise StoppedError(f"stopped: {why}") from None

    def close(self):
        if self.pool is not None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.pool.shutdown()
            self.pool = None


def _start(options):
    os.setpgid(0, 0)  # so that a script that it runs is stopped with it
    most = int(options.gigabytes * 1e9)
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    os.environ["GPULSQ_DEVICE"] = options.device
    warnings.simplefilter("ignore")
    return os.getpid()


def _wait(options):
    if options.device == "cpu":
        return lambda: None
    import cupy

    return cupy.cuda.Device().synchronize  # the whole device, and so torch's stream too


@functools.lru_cache(1)
def _built(device, number, job, folder):
    _built.cache_clear()  # the last draw's arrays go before these come
    feature = feature_of(number)
    data, contenders = feature.build(job, folder), feature.contenders(job, folder)
    if device != "cpu":
        import cupy

        cupy.get_default_memory_pool().free_all_blocks()
        data = replace(data, A=cupy.asarray(data.A), b=cupy.asarray(data.b))
        contenders = contenders[0], *feature.gpu_peers
    return data, {contender.name: contender for contender in contenders}


def build(options, *draw):
    """Make the data ready, and name the contenders, ours first."""
    return list(_built(options.device, *draw)[1])


def timed(options, name, allowed_error, *draw):
    data, contenders = _built(options.device, *draw)
    case = SimpleNamespace(allowed_error=lambda contender: allowed_error)
    return measure(case, contenders[name], data, options.seconds, _wait(options))


def memory(options, name, *draw):
    data, contenders = _built(options.device, *draw)
    if data.A is None or options.device != "cpu":
        return None  # tracemalloc sees neither another process nor a card
    return workspace(contenders[name].prepare(data).run)


def first_call(options, name, *draw):
    """For a new process: the time of a contender's imports and first call."""
    (data, contenders), wait = _built(options.device, *draw), _wait(options)
    start = time.perf_counter()
    contenders[name].prepare(data).run()
    wait()
    return time.perf_counter() - start


def rates(options):
    if options.device == "cpu":
        return hardware.cpu_rates(toy=options.megabytes < 1)
    import cupy

    return hardware.gpu_rates(cupy, _wait(options))


def machine(options):
    if options.device == "cpu":
        return hardware.describe_cpu()
    import cupy

    return hardware.describe_gpu(cupy)
