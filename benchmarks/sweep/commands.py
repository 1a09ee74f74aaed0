"""The `gpulsq` command beside the scripts that a user would write instead, from start to exit."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.model import Call, Contender
from benchmarks.sweep import draws

NUMPY_SCRIPT = "import sys, numpy as n; A, b, x = sys.argv[1:]; "
NUMPY_SCRIPT += "n.save(x, n.linalg.lstsq(n.load(A), n.load(b))[0])"

# Each is an expression for the file's numbers, with the target in the last column.
READERS = {
    "csv": {
        "numpy": "numpy.loadtxt(path, delimiter=',', skiprows=1)",
        "polars": "polars.read_csv(path).to_numpy()",
        "pandas": "pandas.read_csv(path).to_numpy()",
    },
    "parquet": {
        "polars": "polars.read_parquet(path).to_numpy()",
        "pandas": "pandas.read_parquet(path).to_numpy()",
    },
}
SOLVERS = {
    "lstsq": """
coef, _, rank, _ = numpy.linalg.lstsq(X, y)
resid = y - X @ coef
stderr = numpy.sqrt(numpy.linalg.pinv(X.T @ X).diagonal() * (resid @ resid) / (len(y) - rank))
""",
    "statsmodels": """
from statsmodels.regression.linear_model import OLS
found = OLS(y, X).fit()
coef, stderr = found.params, found.bse
""",
}
FIT_SCRIPT = """
import json, sys, numpy, {library}
path = sys.argv[1]
table = {read}
X, y = table[:, :-1], table[:, -1]
if {intercept}:
    X = numpy.column_stack([numpy.ones(len(X), X.dtype), X])
{solve}
coef, stderr = (dict(enumerate(values.tolist())) for values in (coef, stderr))
print(json.dumps(dict(y=dict(coef=coef, stderr=stderr))))
"""


def _process(name, x, *arguments):
    def run():
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr.strip().rpartition("\n")[2] or done.returncode)
        return done.stdout

    return Contender(name, lambda data: Call(run, x), "ours" if name == "gpulsq" else "peer")


def _settle(path):
    """Writing back would otherwise go on while the contenders are timed."""
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


def _array_paths(folder):
    return [Path(folder, f"command-{name}.npy") for name in "Abx"]


def arrays(job, folder):
    data = draws.build(job, folder)
    for path, array in zip(_array_paths(folder), (data.A, data.b), strict=False):
        np.save(path, array)
        _settle(path)
    return replace(data, A=None, b=None)


def solve(job, folder):
    A, b, x = _array_paths(folder)
    return (
        _process("gpulsq", lambda _: np.load(x), "-m", "gpulsq", "solve", A, b, "-o", x),
        _process("numpy script", lambda _: np.load(x), "-c", NUMPY_SCRIPT, A, b, x),
    )


def table(job, folder):
    import polars

    data, path = draws.build(job, folder), Path(folder, f"table.{job.layout}")
    frame = polars.DataFrame({f"x{j}": column for j, column in enumerate(data.A.T)} | {"y": data.b})
    getattr(frame, f"write_{job.layout}")(path)
    _settle(path)
    return replace(data, A=None, b=None)


def fit(job, folder):
    intercept, path = job.kind not in draws.HAS_CONSTANT, Path(folder, f"table.{job.layout}")

    def slopes(output):
        return np.array([*json.loads(output)["y"]["coef"].values()], float)[intercept:]

    def script(library, solver):
        parts = {"read": READERS[job.layout][library], "solve": SOLVERS[solver]}
        text = FIT_SCRIPT.format(library=library, intercept=intercept, **parts)
        return _process(f"{library} and {solver}", slopes, "-c", text, path)

    options = ["-t", "y", "--json", *["--no-intercept"] * (not intercept)]
    return (
        _process("gpulsq", slopes, "-m", "gpulsq", "fit", path, *options),
        *(script(library, "lstsq") for library in READERS[job.layout]),
        script("polars", "statsmodels"),
    )
