"""Running the tests that use a card."""

import collections

from benchmarks import hardware
from benchmarks.gpu import machine
from benchmarks.gpu.child import Child

# Most of the time goes to compiling CuPy's own kernels, which processes can share.
MOST_PROCESSES = 8
# A test that takes this long has its stack written to the log.
SLOW_SECONDS = 60
# The suite has its own run on the emulator; a few tests show that this step works.
REHEARSED = "tests/test_products.py"


def _arguments(pattern, rehearse):
    arguments = ["pytest", "-q", "--tb=short", "-rN", "--continue-on-collection-errors"]
    arguments += ["-p", "no:cacheprovider", "-p", "hypothesispytest", "-p", "benchmarks.gpu.plugin"]
    arguments += ["-o", f"faulthandler_timeout={SLOW_SECONDS}"]
    if machine.has("xdist"):
        processes = min(MOST_PROCESSES, hardware.cores())
        arguments += ["-p", "xdist", f"--numprocesses={processes}", "--maxschedchunk=4"]
    if rehearse:
        return [*arguments, f"--only={pattern or 'broadcast'}", REHEARSED]
    return [*arguments, f"--only={pattern}", "tests"]


class Tally:
    def __init__(self, document):
        self.document, self.count, self.outcomes = document, 0, {}
        self.reasons, self.files = collections.Counter(), set()

    def add(self, name, outcome, text, whole_file):
        if name in self.files:  # each process reports a file that it cannot collect
            return
        if outcome == "failed":
            self.document.fail(name, text)
        elif outcome == "skipped":
            self.reasons[f"{name}: {text}" if whole_file else text] += 1
        if whole_file:
            self.files.add(name)
        else:
            self.outcomes[name] = outcome
            if len(self.outcomes) % 200 == 0:
                self.document.say(self.totals())

    def totals(self):
        counts = collections.Counter(self.outcomes.values())
        found = ", ".join(f"{counts[each]} {each}" for each in ("passed", "failed", "skipped"))
        return f"Of {self.count} tests: {found}, {self.count - len(self.outcomes)} not reached."

    def show(self):
        reasons = (f"- Skipped ({count}): {reason}" for reason, count in self.reasons.items())
        self.document.show(self.totals(), "\n".join(reasons))


def run(document, pattern, deadline):
    tally, arguments = Tally(document), _arguments(pattern, document.rehearse)
    # Warnings are errors, so a stranger's plugin could stop the run.
    with Child(arguments, document.log, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1") as child:
        try:
            while message := child.receive(deadline):
                if "count" in message:
                    tally.count = message["count"]
                else:
                    tally.add(**message)
                tally.show()
        except TimeoutError:
            document.fail(
                "the tests ran out of time", "Choose some with --only, or raise --budget."
            )
            return
    if len(tally.outcomes) < tally.count or "passed" not in tally.outcomes.values():
        document.fail("pytest ended early, or no test passed", child.last_output())
