"""`gpulsq solve` and `gpulsq info`."""

import json
from pathlib import Path

import numpy as np
import pytest

import gpulsq
from gpulsq.backend import cpu
from gpulsq.cli import info, main, memory
from gpulsq.cli.messages import Exit

SOLVE = ["solve", "A.npy", "B.npy", "-o", "X.npy"]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cpu, "KERNEL_WORK", cpu.KERNEL_WORK)  # the command changes it
    save((30, 3), (30,))


def save(*shapes):
    random = np.random.default_rng(0)
    arrays = [random.uniform(size=shape) for shape in shapes]
    for name, array in zip("ABW", arrays, strict=False):
        np.save(f"{name}.npy", array)
    return arrays


@pytest.mark.parametrize("shapes", [((30, 3), (30,)), ((30, 3), (30, 50)), ((5, 30, 3), (5, 30))])
def test_solve(capsys, shapes):
    a, b, w = save(*shapes, (30,))
    assert main([*SOLVE, "-w", "W.npy", "--ridge", "0.5"]) == 0
    np.testing.assert_allclose(np.load("X.npy"), gpulsq.solve(a, b, weights=w, ridge=0.5).x)
    assert not capsys.readouterr().out


def test_trouble_is_reported(capsys):
    a, b = save((30, 3), (30, 2))
    a[:, 1], b[4, 1] = a[:, 0], np.nan
    np.save("A.npy", a)
    np.save("B.npy", b)
    assert main(SOLVE) == Exit.DATA
    assert "b[4, 1] is NaN. Pass --missing drop" in capsys.readouterr().err
    assert not Path("X.npy").exists()
    assert main([*SOLVE, "--missing", "propagate"]) == 0
    err = capsys.readouterr().err
    assert "rank below 3" in err
    assert "1 of 2 solutions are NaN" in err


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_text("1,2,3\n"),
        lambda path: path.write_bytes(path.read_bytes()[:-8]),
        lambda path: np.save(path, np.array([{}] * 30)),
        lambda path: np.save(path, np.full((30, 3), "text")),
        lambda path: np.save(path, np.ones((29, 3))),
        lambda path: np.save(path, 1.0),
    ],
)
def test_bad_arrays(capsys, spoil):
    spoil(Path("A.npy"))
    assert main(SOLVE) == Exit.DATA
    assert "A.npy" in capsys.readouterr().err


def test_refusals(monkeypatch):
    assert main([*SOLVE[:-1], "./B.npy"]) == Exit.USAGE
    assert main(["solve", "absent.npy", *SOLVE[2:]]) == Exit.FILE
    monkeypatch.setattr(memory, "usable_bytes", lambda: 100)
    assert main(SOLVE) == Exit.MEMORY


def test_info_says_why_there_is_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(info, "cuda_unavailable_reason", lambda: "no driver")
    assert main(["info", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["device"], facts["numpy"]) == ("cpu", np.__version__)
    assert "no driver" in facts["gpu"]
    monkeypatch.setenv("GPULSQ_DEVICE", "abacus")
    assert main(["info"]) == 0
    assert "abacus" in capsys.readouterr().out


@pytest.mark.parametrize("command", [[], ["solve"]])
def test_help_fits_the_terminal(monkeypatch, capsys, command):
    monkeypatch.setenv("COLUMNS", "60")
    with pytest.raises(SystemExit):
        main([*command, "--help"])
    assert max(map(len, capsys.readouterr().out.splitlines())) <= 60
