"""Time gpulsq beside its peers on the CPU and print a Markdown table.

The exit status is 1 if gpulsq fails or gives a wrong answer. A missed target is only marked.
"""

import argparse
import re
import sys

from benchmarks import cases, hardware, table
from benchmarks.measure import measure, workspace


def run_case(case, sizes, only_ours, budget):
    data, outcomes = case.build(*sizes), {}
    for contender in case.contenders:
        if only_ours and not contender.name.startswith("gpulsq"):
            continue
        outcome = outcomes[contender.name] = measure(case, contender, data, budget)
        if contender.role == "ours" and outcome.seconds is not None:
            outcome.workspace = workspace(contender.prepare(data).run)
    return outcomes, data.nbytes


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("-k", default="", metavar="PATTERN", help="a regex for the cases' names")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that it all runs")
    parser.add_argument("--only-ours", action="store_true", help="leave out the other libraries")
    parser.add_argument("--scale", type=float, default=1.0, help="multiply each job's size")
    parser.add_argument("--seconds", type=float, help="time spent on repeats of each contender")
    options = parser.parse_args()
    chosen = [case for case in cases.load() if re.search(options.k, case.name)]
    if not chosen:
        parser.error("no case matches; there are:\n" + "\n".join(c.name for c in cases.load()))

    budget = options.seconds or (0.005 if options.toy else 1.0)
    rates, right = hardware.cpu_rates(options.toy), True
    print(table.HEADER)
    for case in chosen:
        sizes = case.sizes(options.toy, options.scale)
        outcomes, input_bytes = run_case(case, sizes, options.only_ours, budget)
        print(table.row(case, outcomes, rates, input_bytes, sizes), flush=True)
        ours = outcomes[case.contenders[0].name]
        right &= ours.seconds is not None and not ours.wrong
    # Last, because a BLAS can be named only once its library has been loaded.
    print(f"\n{hardware.describe_cpu()}\n{rates}\n{hardware.versions()}\n\n{table.LEGEND}")
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
