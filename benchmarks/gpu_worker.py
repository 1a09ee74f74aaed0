"""One contender's GPU cases, in a process of their own, since CUDA calls cannot be interrupted.

Each result is a line of JSON, after `MARK` so that a library's own output cannot be taken for one.
"""

import argparse
import json
from dataclasses import asdict

import numpy as np

from benchmarks import cases, hardware
from benchmarks.measure import Outcome, measure

MARK = "result: "
PROBE = "probe"


def send(**message):
    print("\n" + MARK + json.dumps(message), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender")
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if options.rehearse:
        xp, wait = np, lambda: None
    else:
        import cupy as xp

        # This waits for the whole device, and so for the other libraries' streams too.
        wait = xp.cuda.Device().synchronize

    if options.contender == PROBE:
        if options.rehearse:
            send(hardware=hardware.describe_cpu(), rates=hardware.cpu_rates(toy=True))
        else:
            send(hardware=hardware.describe_gpu(xp), rates=hardware.gpu_rates(xp, wait))
        return

    def release():
        if not options.rehearse:
            wait()
            xp.get_default_memory_pool().free_all_blocks()

    by_name = {case.name: case for case in cases.load("GPU_CASES")}
    for case in map(by_name.get, options.cases):
        contender = next(c for c in case.contenders if c.name == options.contender)
        try:
            data = case.build(*case.sizes(options.rehearse), xp=xp)
        except MemoryError:
            send(outcome=asdict(Outcome(note="skipped: the data do not fit")), input_bytes=0)
        else:
            release()
            outcome = measure(case, contender, data, 0.005 if options.rehearse else 0.5, wait)
            send(outcome=asdict(outcome), input_bytes=data.nbytes)
            del data
        release()


if __name__ == "__main__":
    main()
