"""Timing the cases, stage by stage, and within a stage gpulsq before its peers."""

import re
import time

from benchmarks import table
from benchmarks.gpu import cases, machine
from benchmarks.gpu.child import Child
from benchmarks.measure import Outcome

# The longest that a worker may take to start and build a case's data, and then to run the case,
# with compiling. A peer that loops over a large stack would take minutes.
BUILD_SECONDS, OUR_SECONDS, PEER_SECONDS = 60, 60, 15


class Timing:
    def __init__(self, document, rates, pattern):
        self.document, self.rates = document, rates
        self.cases = [case for name, case in cases.BY_NAME.items() if re.search(pattern, name)]
        self.outcomes = {
            case.name: {each.name: Outcome(note="not run") for each in case.contenders}
            for case in self.cases
        }
        self.input_bytes = dict.fromkeys(self.outcomes, 0)

    def run(self, deadline):
        if not self.cases:
            self.document.fail("no case matches --only", "\n".join(cases.BY_NAME))
        stages = [
            (chosen, share)
            for every, share in cases.STAGES
            if (chosen := [case for case in every if case.name in self.outcomes])
        ]
        for number, (chosen, share) in enumerate(stages, 1):
            self._run_stage(chosen, deadline if number == len(stages) else _part(deadline, share))
        self._show()

    def _run_stage(self, chosen, deadline):
        jobs = [(case, contender) for case in chosen for contender in case.contenders]
        self._run_jobs([job for job in jobs if job[1].role == "ours"], deadline)
        others = [job for job in jobs if job[1].role != "ours"]
        libraries = sorted({each.library for _, each in others}, key=lambda name: name == "jax")
        for number, library in enumerate(libraries):
            own = [job for job in others if job[1].library == library]
            if machine.has(library):
                # More than an even share, since most finish early and pass their time on.
                self._run_jobs(own, _part(deadline, min(1, 1.5 / (len(libraries) - number))))
            else:
                for case, contender in own:
                    self.outcomes[case.name][contender.name].note = "skipped: not installed"

    def _run_jobs(self, jobs, deadline):
        """In one process, and in a new one after a job that fails or hangs."""
        flags = ["--rehearse"] if self.document.rehearse else []
        while jobs and time.monotonic() < deadline:
            words = [each.name for job in jobs for each in job]
            with Child(["benchmarks.gpu.worker", *words, *flags], self.document.log) as child:
                healthy = True
                while jobs and healthy:
                    (case, contender), *jobs = jobs
                    outcome = self._await(child, case, contender, deadline)
                    self._record(case, contender, outcome)
                    healthy = outcome.seconds is not None or outcome.skipped

    def _await(self, child, case, contender, deadline):
        limit = BUILD_SECONDS
        try:
            while message := child.receive(min(deadline, time.monotonic() + limit)):
                if "outcome" in message:
                    return Outcome(**message["outcome"])
                self.input_bytes[case.name] = message["input_bytes"]
                limit = OUR_SECONDS if contender.role == "ours" else PEER_SECONDS
        except TimeoutError:
            if time.monotonic() >= deadline:
                return Outcome(note="skipped: out of time")
            return Outcome(note=f"stopped after {limit} s", details=child.last_output())
        return Outcome(note="failed: the process ended", details=child.last_output())

    def _record(self, case, contender, outcome):
        self.outcomes[case.name][contender.name] = outcome
        self._show()
        name = f"{case.name}, at toy size" if self.document.rehearse else case.name
        title = f"{name}: {contender.name} {table.time_or_note(outcome)}"
        right = outcome.seconds is not None and not outcome.wrong
        if contender.role == "ours" and not (right or outcome.skipped):
            self.document.fail(title, outcome.details)
        else:
            self.document.say(title)
            if outcome.details:
                print(outcome.details, file=self.document.log)

    def _show(self):
        rows = (
            table.gpu_row(
                case,
                self.outcomes[case.name],
                self.rates,
                self.input_bytes[case.name],
                case.sizes(self.document.rehearse),
            )
            for case in self.cases
        )
        self.document.show("\n".join([table.GPU_HEADER, *rows]), table.GPU_LEGEND)


def _part(deadline, share):
    now = time.monotonic()
    return now + share * (deadline - now)
