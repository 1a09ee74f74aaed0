"""Work in a process of its own, since a CUDA call cannot be interrupted and a fault is lasting.

A child's message is a line of JSON after `MARK`, so that no library's output is taken for one.
"""

import collections
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MARK = "message: "
LINES_KEPT = 40


def send(**message):
    print("\n" + MARK + json.dumps(message), flush=True)


class Child:
    """`python -m` in the checkout. All else that it prints goes to `log`."""

    def __init__(self, arguments, log, **variables):
        environment = {name: x for name, x in os.environ.items() if name != "GPULSQ_DEVICE"}
        # JAX would otherwise claim most of the card before the data are built.
        environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
        self._process = subprocess.Popen(
            [sys.executable, "-X", "faulthandler", "-m", *arguments],
            cwd=ROOT,
            env=environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            process_group=0,  # so that its own children can be stopped with it
        )
        self._log, self._lines = log, queue.SimpleQueue()
        self._recent = collections.deque(maxlen=LINES_KEPT)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self._process.stdout as output:
            for line in output:
                self._lines.put(line)
        self._lines.put(None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def receive(self, deadline):
        """The next message, or None once the process has ended. Raises TimeoutError."""
        while (left := deadline - time.monotonic()) > 0:
            try:
                line = self._lines.get(timeout=left)
            except queue.Empty:
                break
            if line is None:
                return None
            if line.startswith(MARK):
                return json.loads(line.removeprefix(MARK))
            if line.strip():
                self._log.write(line)
                self._recent.append(line)
        raise TimeoutError

    def status(self):
        """Once `receive` has given None."""
        return self._process.wait()

    def last_output(self):
        return "".join(self._recent)
