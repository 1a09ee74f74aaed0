"""Run the tests or the benchmarks on a GPU, and write what is found as it is found.

The exit status is 1 if there is no usable GPU, a test fails or is not reached, or gpulsq fails or
is wrong on a case. A missed target is only marked.
"""

import argparse
import signal
import sys
import time
from pathlib import Path

from benchmarks.gpu import machine, testing
from benchmarks.gpu.document import Document
from benchmarks.gpu.timing import Timing

BUDGET_SECONDS = 450
TEST_SHARE = 0.4  # of the budget, when one command runs both parts


def run_tests(document, pattern, deadline):
    if machine.has_all(machine.NEEDED + machine.NEEDED_BY_TESTS, document):
        machine.build_kernels(document, deadline)
        if machine.probe(document, deadline):
            testing.run(document, pattern, deadline)


def run_benchmarks(document, pattern, deadline):
    if machine.has_all(machine.NEEDED, document):
        machine.build_kernels(document, deadline)
        if rates := machine.probe(document, deadline):
            Timing(document, rates, pattern).run(deadline)


PARTS = {
    "tests": (run_tests, "gpu-tests", "gpulsq GPU tests"),
    "benchmarks": (run_benchmarks, "gpu-report", "gpulsq GPU report"),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(PARTS), help="by default, both")
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regex for their names")
    parser.add_argument("--rehearse", action="store_true", help="on the emulator, at toy sizes")
    parser.add_argument("--out", type=Path, default=Path(), metavar="DIR", help="where to write")
    parser.add_argument("--budget", type=float, default=BUDGET_SECONDS, metavar="SECONDS")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that no child outlives this process
    start, documents = time.monotonic(), []
    for part in [options.part] if options.part else PARTS:
        run, name, title = PARTS[part]
        share = TEST_SHARE if part == "tests" and not options.part else 1
        with Document(options.out, name, title, options.rehearse) as document:
            run(document, options.only, start + share * options.budget)
        documents.append(document)
    for document in documents:
        print(f"\n{document.summary()}")
    return 1 if any(document.failures for document in documents) else 0


if __name__ == "__main__":
    sys.exit(main())
