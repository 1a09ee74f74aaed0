"""A small clean file, and a fixture that runs `gpulsq fit`."""

import json
from pathlib import Path

import pytest

from gpulsq.backend import cpu
from gpulsq.cli import main

ROWS = "1,0.5,2.25\n2,-1.5,3\n3,1234.5,8\n4,2,-1\n5,7.25,4.5\n"
CLEAN = "a,b,y\n" + ROWS


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Fits y on some files. Gives the statistics, or the exit code and the message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cpu, "KERNEL_WORK", cpu.KERNEL_WORK)  # the command changes it

    def run(content, *options, name=None):
        zipped = isinstance(content, bytes) and content.startswith(b"\x1f\x8b")
        name = name or "data.csv" + ".gz" * zipped
        if content is not None:
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        code = main(["fit", name, "-t", "y", "--json", *options])
        out, run.err = capsys.readouterr()
        assert bool(out) == (code == 0)
        return (code, run.err) if code else json.loads(out)["y"]

    return run
