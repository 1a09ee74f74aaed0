"""`gpulsq fit`: its options and its outputs. Reading files is in test_cli_files.py."""

import csv
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import statsmodels.api as sm
from matplotlib import pyplot

from gpulsq.backend import cpu
from gpulsq.cli import dataset, fit, main, memory, plot, report
from gpulsq.cli.messages import Exit


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(300, 4)), columns=["a", "b", "y", "z"])
    frame["y"] += 1 + 2 * frame.a
    frame["w"] = random.uniform(1, 2, 300)
    frame["g"] = random.choice(["007", "7", "NA", "=1+1"], 300)
    frame["firm"] = random.integers(25, size=300)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cpu, "KERNEL_WORK", cpu.KERNEL_WORK)  # the command changes it
    monkeypatch.setattr(dataset, "BLOCK_NUMBERS", 1)
    monkeypatch.setattr(dataset, "LEAST_BLOCK_ROWS", 128)
    frame.to_csv("data.csv", index=False)
    return frame


FIT = ["fit", "data.csv", "-t", "y", "-f", "a,b"]


def fitted(capsys, *options):
    assert main([*FIT, "--json", *options]) == 0
    return json.loads(capsys.readouterr().out)


def reference(frame, target="y", weights=1.0, **options):
    return sm.WLS(frame[target], sm.add_constant(frame[["a", "b"]]), weights).fit(**options)


def assert_same(found, expected):
    assert list(found["coef"]) == ["intercept", "a", "b"]
    np.testing.assert_allclose(list(found["coef"].values()), expected.params, rtol=1e-10)
    np.testing.assert_allclose(list(found["stderr"].values()), expected.bse, rtol=1e-10)
    assert found["nobs"] == expected.nobs
    assert found["r2"] == pytest.approx(expected.rsquared)


def test_summary(capsys):
    assert main(FIT) == 0
    out, err = capsys.readouterr()
    assert "intercept" in out
    assert not err


def test_several_targets_and_weights(capsys, data):
    found = fitted(capsys, "-t", "z", "-w", "w")
    for target in "yz":
        assert_same(found[target], reference(data, target, data.w))


def test_covariances(capsys, data):
    assert_same(fitted(capsys, "--cov", "hc3")["y"], reference(data, cov_type="HC3"))
    expected = reference(data, cov_type="cluster", cov_kwds={"groups": data.firm})
    assert_same(fitted(capsys, "--cluster", "firm")["y"], expected)
    expected = reference(data, cov_type="HAC", cov_kwds={"maxlags": 3})
    assert_same(fitted(capsys, "--cov", "HAC", "--lags", "3")["y"], expected)


@pytest.mark.parametrize("flags", [[], ["--no-t"]])
def test_robust_errors_use_t_by_default(capsys, data, flags):
    for options, keywords in (
        (["--cluster", "firm"], {"cov_type": "cluster", "cov_kwds": {"groups": data.firm}}),
        (["--cov", "HC1"], {"cov_type": "HC1"}),
    ):
        expected = reference(data, use_t=not flags, **keywords).pvalues
        found = fitted(capsys, *options, *flags)["y"]["pvalues"]
        np.testing.assert_allclose(list(found.values()), expected, rtol=1e-8)


def test_labels_are_text(capsys, data):
    found = fitted(capsys, "-g", "g")["y"]["groups"]
    assert list(found) == ["007", "7", "=1+1", "NA"]
    for label, rows in data.groupby("g"):
        assert_same(found[label], reference(rows))


def test_ridge_without_intercept(capsys, data):
    x = data[["a", "b"]].to_numpy()
    expected = np.linalg.solve(x.T @ x + 50 * np.eye(2), x.T @ data.y)
    found = fitted(capsys, "--ridge", "50", "--no-intercept")["y"]["coef"]
    assert found == pytest.approx(dict(zip("ab", expected, strict=True)))


def test_a_gap_in_one_target_leaves_the_other_whole(capsys, data):
    data.loc[200, "z"] = np.nan
    data.to_csv("data.csv", index=False)
    found = fitted(capsys, "-t", "z", "--missing", "drop")
    assert_same(found["y"], reference(data))
    assert_same(found["z"], reference(data.dropna(), "z"))


def test_a_missing_label_is_a_gap(capsys, data):
    data.loc[200, "g"] = ""
    data.to_csv("data.csv", index=False)
    assert main([*FIT, "-g", "g"]) == Exit.DATA
    assert "data row 201: column 'g' is empty" in capsys.readouterr().err
    found = fitted(capsys, "-g", "g", "--missing", "drop")["y"]["groups"]
    assert sum(group["nobs"] for group in found.values()) == 299


def test_weights(capsys, data):
    data.loc[5, ["w", "a"]] = 0.0, np.inf
    data.to_csv("data.csv", index=False)
    rest = data.drop(5)
    assert_same(fitted(capsys, "-w", "w")["y"], reference(rest, weights=rest.w))
    data.loc[9, "w"] = -2.5
    data.to_csv("data.csv", index=False)
    assert main([*FIT, "-w", "w"]) == Exit.DATA
    assert "column 'w' has the weight '-2.5'" in capsys.readouterr().err


def test_what_is_not_estimable_is_null(capsys, data):
    data.assign(b=data.a).to_csv("data.csv", index=False)
    found = fitted(capsys)["y"]
    assert found["rank"] == 2
    assert found["stderr"]["a"] is None


def test_output_files(data):
    data.rename(columns={"a": "@SUM(1)"}).to_csv("data.csv", index=False)
    for name in ("out.csv", "it's.parquet"):
        assert main(["fit", "data.csv", "-t", "y", "-f", "@SUM(1),b", "-g", "g", "-o", name]) == 0
    with open("out.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {"'@SUM(1)", "'=1+1", "007"} <= {cell for row in rows for cell in row.values()}
    exact = pq.read_table("it's.parquet").to_pydict()
    assert exact["term"][1] == "@SUM(1)"
    assert exact["coef"] == [float(row["coef"]) for row in rows]
    assert exact["estimable"] == [True] * len(rows)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch, capsys):
    def fill_the_disk(_, path):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(report, "write_table", fill_the_disk)
    (tmp_path / "out.csv").write_text("old")
    assert main([*FIT, "-o", "out.csv"]) == Exit.FILE
    assert "Cannot write out.csv: No space" in capsys.readouterr().err
    assert (tmp_path / "out.csv").read_text() == "old"
    assert sorted(os.listdir()) == ["data.csv", "out.csv"]


def test_an_input_is_never_overwritten(capsys):
    os.link("data.csv", "same.csv")
    assert main([*FIT, "-o", "same.csv"]) == Exit.USAGE
    assert "is an input" in capsys.readouterr().err


@pytest.mark.parametrize("missing", ["raise", "drop"])
def test_the_plot_shows_residuals_of_the_whole_fit(tmp_path, monkeypatch, data, missing):
    figures, close = [], pyplot.close
    monkeypatch.setattr(pyplot, "close", lambda figure: (figures.append(figure), close(figure)))
    monkeypatch.setattr(plot, "MOST_ROWS", 100)
    assert main([*FIT, "-t", "z", "-w", "w", "--missing", missing, "--plot", "fit.png"]) == 0
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
    drawn = np.asarray(figures[-1].axes[0].collections[0].get_offsets())[:, 1]
    gaps = np.abs(drawn[:, None] - reference(data, weights=data.w).resid.to_numpy())
    assert gaps.min(axis=1).max() < 1e-12
    assert len(set(gaps.argmin(axis=1))) == 100
    assert gaps.argmin(axis=1).max() > 256


def test_plot_names_its_extra_before_any_work(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["fit", "absent.csv", "-t", "y", "--plot", "fit.png"]) == Exit.UNAVAILABLE
    assert "[plot]" in capsys.readouterr().err


def test_a_factor_too_large_is_refused_at_once(monkeypatch, capsys):
    monkeypatch.setattr(memory, "usable_bytes", lambda: 100)
    monkeypatch.delattr(dataset.Dataset, "blocks")
    assert main(FIT) == Exit.MEMORY
    assert "3 x 3" in capsys.readouterr().err


def test_progress_shows_only_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(fit, "PROGRESS_DELAY", 0)
    assert main(FIT) == 0
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(FIT) == 0
    assert "pass 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "code", "says"),
    [
        ("-t frim", Exit.USAGE, "Did you mean 'firm'?"),
        ("-f y", Exit.USAGE, "'y' more than once"),
        ("-x w", Exit.USAGE, "not both"),
        ("--lags 2", Exit.USAGE, "--cov HAC"),
        ("--cluster g --cov HC1", Exit.USAGE, "leave out --cov"),
        ("--cluster g,firm,w", Exit.USAGE, "two"),
        ("--thousands .", Exit.USAGE, "--decimal"),
        ("-o out.xlsx", Exit.USAGE, ".csv or .parquet"),
        ("-o nowhere/out.csv", Exit.FILE, "Cannot write nowhere/out.csv"),
        ("--device cuda:99", Exit.UNAVAILABLE, "cuda:99"),
    ],
)
def test_mistakes(capsys, options, code, says):
    assert main([*FIT, *options.split()]) == code
    out, err = capsys.readouterr()
    assert says in err
    assert not out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_a_query_leaves_no_traceback_and_no_file(monkeypatch, capsys, number):
    def interrupted(_, path):
        path.write_text("half")
        try:
            signal.raise_signal(number)
        except BaseException as error:  # as a library may
            raise RuntimeError("Query interrupted") from error

    monkeypatch.setattr(report, "write_table", interrupted)
    before = signal.signal(number, signal.default_int_handler)  # a background run ignores SIGINT
    try:
        with pytest.raises(SystemExit) as stopped:
            main([*FIT, "-o", "out.csv"])
    finally:
        signal.signal(number, before)
    assert stopped.value.code == 128 + number
    assert capsys.readouterr() == ("", "")
    assert os.listdir() == ["data.csv"]


def test_stdout_may_be_closed(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert main([*FIT, "-o", "out.csv"]) == 0


def test_the_command_runs_without_numba(request):
    pd.DataFrame({"a": np.arange(1_000_000) % 97, "y": range(1_000_000)}).to_csv(
        "m.csv", index=False
    )
    np.save("m.npy", np.random.default_rng(0).normal(size=(500_000, 2)))
    for command in ("fit m.csv -t y", "solve m.npy m.npy -o x.npy"):
        script = (
            "import sys; sys.modules['numba'] = None; from gpulsq.cli import main; sys.exit(main())"
        )
        done = subprocess.run(
            [sys.executable, "-c", script, *command.split(), "--device", "cpu"],
            env=os.environ | {"PYTHONPATH": str(request.config.rootpath)},
            capture_output=True,
        )
        assert done.returncode == 0, done.stderr


def test_the_plain_install_is_enough(request, data):
    """Nor is pandas imported where it is installed: that would double the time to start."""
    data.loc[3, ["a", "g"]] = None
    data.assign(b=data.b.astype(str), day=pd.Timestamp(2024, 1, 31)).to_parquet("data.parquet")
    data.assign(day="x").to_csv("data.csv", index=False, na_rep="n/a")
    script = (
        "import sys; from gpulsq.cli import main; code = main();"
        "assert not {'pandas', 'polars', 'matplotlib', 'numba', 'duckdb'} & set(sys.modules);"
        "sys.exit(code)"
    )
    options = "-t y -f a,b --json -g g --cluster firm,day --missing drop --na=-9 -o out.parquet"
    done = subprocess.run(
        [sys.executable, "-c", script, "fit", "data.csv", "data.parquet", *options.split()],
        env=os.environ | {"PYTHONPATH": str(request.config.rootpath)},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    assert "y" in json.loads(done.stdout)
