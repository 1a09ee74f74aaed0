"""Run the GPU tests, then the GPU benchmarks, and write gpu-report.md as they go.

The exit status is 1 if there is no usable GPU, a test fails, or gpulsq fails or is wrong on a case.
"""

import argparse
import json
import os
import queue
import subprocess
import sys
import threading
import time
from pathlib import Path

from benchmarks import cases, hardware, table
from benchmarks.gpu_worker import MARK, PROBE
from benchmarks.measure import Outcome

ROOT = Path(__file__).resolve().parent.parent
BUDGET_SECONDS = 450
TEST_SHARE = 0.4
# The longest that one case may take, importing its library and compiling included.
CASE_SECONDS = 45
REHEARSAL = "**A rehearsal on the CPU at toy sizes. This is no GPU result.**"


class Child:
    """A Python process in the checkout, whose output is read against a deadline."""

    def __init__(self, arguments, log):
        environment = os.environ | {
            # JAX would otherwise claim most of the card before the data are built.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "PYTHONUNBUFFERED": "1",
        }
        self.process = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self.log, self.last_line, self.lines = log, "", queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.stdout as output:
            for line in output:
                self.lines.put(line)
        self.lines.put(None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def receive(self, deadline):
        """The next result, or None once the process has ended. Raises TimeoutError."""
        while (left := deadline - time.monotonic()) > 0:
            try:
                line = self.lines.get(timeout=left)
            except queue.Empty:
                break
            if line is None:
                return None
            self.log.write(line)
            if line.startswith(MARK):
                return json.loads(line.removeprefix(MARK))
            self.last_line = line.strip() or self.last_line
        raise TimeoutError


class Report:
    def __init__(self, path, log, rehearse):
        self.path, self.log, self.rehearse = path, log, rehearse
        self.cases = cases.load("GPU_CASES")
        self.outcomes = {
            case.name: {c.name: Outcome(note="not run") for c in case.contenders}
            for case in self.cases
        }
        self.input_bytes, self.rates = {}, None
        self.hardware, self.tests = "Hardware: not yet known.", "not run"

    def write(self):
        rows = (
            table.row(
                case,
                self.outcomes[case.name],
                self.rates,
                self.input_bytes.get(case.name, 0),
                case.sizes(self.rehearse),
            )
            for case in self.cases
        )
        paragraphs = [
            "# gpulsq GPU report",
            REHEARSAL if self.rehearse else "Data are resident on the device.",
            f"{self.hardware}\n{self.rates or ''}\n{hardware.versions()}",
            f"Tests: {self.tests}",
            "\n".join([table.HEADER, *rows]),
            table.LEGEND,
        ]
        self.path.write_text("\n\n".join(paragraphs) + "\n")

    def worker(self, *arguments):
        flags = ["--rehearse"] if self.rehearse else []
        return Child(["benchmarks.gpu_worker", *arguments, *flags], self.log)

    def probe(self, deadline):
        with self.worker(PROBE) as child:
            try:
                found = child.receive(deadline)
            except TimeoutError:
                found, child.last_line = None, "no answer in time"
        if found:
            self.hardware, self.rates = found["hardware"], hardware.Rates(*found["rates"])
        else:
            self.hardware = f"**No usable GPU:** {child.last_line}"
        self.write()
        return bool(found)

    def test(self, deadline):
        # These have no GPU tests, and need DuckDB, which a bare machine may lack.
        selection = ["-k", "cuda", "--ignore-glob=*test_cli*", "--ignore=tests/test_cores.py"]
        if self.rehearse:
            # The suite has its own run; one file shows that this step works.
            selection.append("tests/test_lstsq.py")
        with Child(["pytest", "-q", "--tb=short", *selection], self.log) as child:
            try:
                while child.receive(deadline):
                    continue
                passed, summary = child.process.wait() == 0, child.last_line.strip("= ")
            except TimeoutError:
                passed, summary = False, f"stopped at the time limit, after `{child.last_line}`"
        if not self.rehearse and "passed" not in summary:
            passed = False
        self.tests = f"{'' if passed else '**FAILED:** '}{summary} (`pytest {' '.join(selection)}`)"
        self.write()
        return passed

    def time(self, contender, deadline):
        """Run each of a contender's cases, in a new process after one that fails or hangs."""
        pending = [name for name, outcomes in self.outcomes.items() if contender in outcomes]
        while pending and time.monotonic() < deadline:
            with self.worker(contender, *pending) as child:
                healthy = True
                while pending and healthy:
                    name = pending.pop(0)
                    outcome = self.outcomes[name][contender] = self._await(child, name, deadline)
                    healthy = outcome.seconds is not None or outcome.skipped
                    self.write()
        for name in pending:
            self.outcomes[name][contender].note = "not run: out of time"
        self.write()

    def _await(self, child, name, deadline):
        start = time.monotonic()
        # Half of what is left at most, so that one hang leaves time for the other cases.
        limit = min(CASE_SECONDS, max((deadline - start) / 2, min(10, deadline - start)))
        try:
            message = child.receive(start + limit)
        except TimeoutError:
            return Outcome(note=f"stopped after {max(limit, 0):.0f} s")
        if message is None:
            return Outcome(note=f"failed: the process ended ({child.last_line[:120]})")
        self.input_bytes[name] = message["input_bytes"] or self.input_bytes.get(name, 0)
        return Outcome(**message["outcome"])

    def time_all(self, deadline):
        """Ours first. Each contender gets a share of what is left, so unused time passes on."""
        names = list(dict.fromkeys(c.name for case in self.cases for c in case.contenders))
        for i, name in enumerate(names):
            print(f"Timing {name}", file=sys.stderr)
            now = time.monotonic()
            self.time(name, now + (deadline - now) * min(1, 1.5 / (len(names) - i)))

    def ours_is_right(self):
        outcomes = (
            self.outcomes[case.name][c.name]
            for case in self.cases
            for c in case.contenders
            if c.role == "ours"
        )
        return all(o.skipped or (o.seconds is not None and not o.wrong) for o in outcomes)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at toy sizes")
    parser.add_argument("--out", type=Path, default=Path(), metavar="DIR", help="where to write")
    parser.add_argument("--budget", type=float, default=BUDGET_SECONDS, metavar="SECONDS")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    deadline = start + options.budget
    with open(options.out / "gpu-report.log", "w", buffering=1) as log:
        report = Report(options.out / "gpu-report.md", log, options.rehearse)
        if not report.probe(min(deadline, start + CASE_SECONDS)):
            print(report.hardware, "\nTo run without one, pass --rehearse.", file=sys.stderr)
            return 1
        print(f"{report.hardware}\nTesting", file=sys.stderr)
        passed = report.test(min(deadline, time.monotonic() + TEST_SHARE * options.budget))
        report.time_all(deadline)
    print(report.path.read_text())
    return 0 if passed and report.ours_is_right() else 1


if __name__ == "__main__":
    sys.exit(main())
