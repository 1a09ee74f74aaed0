"""Time the `gpulsq` command from start to exit, on files made in a temporary folder.

At full size that takes 4 GB of disk. The exit status is 1 if an answer is wrong. A missed target
is only marked.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FEATURES = 20
PARQUET_BYTES, CSV_BYTES, SMALL_ROWS = 4e9, 1e9, 1000
WARMING_ROWS = 200_000  # enough to make a bare checkout compile its kernels
PARQUET_ROW_BYTES, CSV_ROW_BYTES = 8 * (FEATURES + 1), 20 * (FEATURES + 1)
MOST_MEMORY, LEAST_SPEEDUP, MOST_SECONDS = 600e6, 2.5, 1.5

# Run apart: a child's peak memory is never reported below its parent's.
GENERATE = """
import sys, duckdb
path, rows, features = sys.argv[1], *map(int, sys.argv[2:])
columns = ", ".join(f"random() - 0.5 AS x{j}" for j in range(features))
signal = " + ".join(f"{j + 1} * x{j}" for j in range(features))
duckdb.execute("SET enable_progress_bar = false; SET preserve_insertion_order = false")
rows = f"SELECT *, 3 + {signal} + random() - 0.5 AS y FROM (SELECT {columns} FROM range({rows}))"
duckdb.execute(f"COPY ({rows}) TO $path", {"path": path})
"""
PEER = """
import json, sys, pandas, statsmodels.api as sm
data = pandas.read_csv(sys.argv[1])
found = sm.OLS(data.pop("y"), sm.add_constant(data)).fit()
print(json.dumps({"y": {"coef": found.params.to_dict(), "stderr": found.bse.to_dict()}}))
"""


def run(*arguments):
    """The stdout, the seconds and the peak resident bytes of a new Python process."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"A run failed, with wait status {status}.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return output, time.perf_counter() - start, peak


def measure(repeats, *arguments):
    outputs, seconds, peaks = zip(*(run(*arguments) for _ in range(repeats)), strict=True)
    found = json.loads(outputs[0])["y"]
    answer = [list(found[name].values()) for name in ("coef", "stderr")]
    return answer, statistics.median(seconds), max(peaks)


def fit(path, rows, repeats):
    run("-c", GENERATE, path, max(int(rows), SMALL_ROWS), FEATURES)
    return measure(repeats, "-m", "gpulsq", "fit", path, "-t", "y", "--json", "--device", "cpu")


def recovers_the_truth(answer):
    truth = [3, *range(1, FEATURES + 1)]
    return all(abs(x - t) < 6 * error for x, error, t in zip(*answer, truth, strict=True))


def agrees(answer, other):
    pairs = zip(answer[0] + answer[1], other[0] + other[1], strict=True)
    return all(abs(ours - theirs) <= 1e-9 * abs(theirs) for ours, theirs in pairs)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.command", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiply the large files' sizes")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each; times are medians")
    options = parser.parse_args()

    def report(path, seconds, peak, right, target, met):
        verdict = "" if options.scale != 1 else ", met" if met else ", MISSED"
        size = f"{path.stat().st_size / 1e6:,.1f} MB {path.suffix[1:]}"
        wrong = "" if right else " (WRONG)"
        print(f"| {size} | {seconds:.2f} s{wrong} | {peak / 1e6:.0f} MB | {target}{verdict} |")
        sys.stdout.flush()
        path.unlink()
        return right

    print("| file | gpulsq fit | peak memory | target |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        # Nobody should be timed compiling, be it Python's bytecode or a bare checkout's kernels.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ.setdefault("PYTHONPYCACHEPREFIX", str(Path(folder, "bytecode")))
        path = Path(folder, "small.csv")
        fit(path, WARMING_ROWS * min(1, options.scale), 1)
        run("-c", PEER, path)
        answer, seconds, peak = fit(path, SMALL_ROWS, options.repeats)
        target, met = f"under {MOST_SECONDS} s", seconds < MOST_SECONDS
        right = report(path, seconds, peak, recovers_the_truth(answer), target, met)

        path, rows = Path(folder, "large.csv"), options.scale * CSV_BYTES / CSV_ROW_BYTES
        answer, seconds, peak = fit(path, rows, options.repeats)
        theirs, their_seconds, their_peak = measure(options.repeats, "-c", PEER, path)
        speedup = their_seconds / seconds
        target = (
            f"{speedup:.1f}x pandas and statsmodels ({their_seconds:.2f} s, "
            f"{their_peak / 1e6:,.0f} MB); at least {LEAST_SPEEDUP:g}x"
        )
        met = speedup >= LEAST_SPEEDUP
        right &= report(path, seconds, peak, agrees(answer, theirs), target, met)

        path = Path(folder, "large.parquet")
        rows = options.scale * PARQUET_BYTES / PARQUET_ROW_BYTES
        answer, seconds, peak = fit(path, rows, options.repeats)
        target, met = f"under {MOST_MEMORY / 1e6:.0f} MB", peak < MOST_MEMORY
        right &= report(path, seconds, peak, recovers_the_truth(answer), target, met)
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
