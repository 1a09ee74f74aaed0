"""Encodings, layouts and Parquet's types give the clean file's answer. Other formats are named."""

import bz2
import datetime
import gzip
import io
import lzma
import tarfile
import uuid
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpulsq.cli.messages import Exit
from tests.commands import CLEAN, ROWS, run

__all__ = ["run"]  # a fixture

FRAME = pd.read_csv(io.StringIO(CLEAN))
CARS = ["Mazda RX4", "Datsun 710", "Valiant", "Fiat 128", "Volvo"]


def named(header, names, separator=","):
    rows = (f"{name},{row}\n" for name, row in zip(names, ROWS.split(), strict=True))
    return (f"{header}\n" + "".join(rows)).replace(",", separator)


def in_quotes(names):
    return [f'"{name}"' for name in names]


SAME = {
    "mixed line ends": (CLEAN.replace("\n", "\r\n", 2).replace("8\n", "8\r"),),
    "CR CR LF": (CLEAN.replace("\n", "\r\r\n"),),
    "aligned right": (FRAME.to_string(index=False),),
    "aligned, and said so": (FRAME.to_string(index=False), "--separator", "space"),
    "aligned left": (CLEAN.replace(",", "\t").replace("\n", "  \n").expandtabs(10),),
    "aligned with tabs": (CLEAN.replace(",", "\t\t", 2).replace(",", " \t"),),
    "aligned below a title": ("Sales of y by shop\n\n" + FRAME.to_string(index=False),),
    "savetxt": ("# " + CLEAN.replace(",", " "),),
    "write.table with text": (
        named('"a","b","y","n"', in_quotes([7, 3, 5, 12, 40]))
        .replace("\n", ',"x"\n')
        .replace(',"x"', "", 1),
        *("-x", "n"),
    ),
    "single spaces": (CLEAN.replace(",", " "),),
    "a gap between single spaces": (
        (CLEAN + "1,,2\n").replace(",", " "),
        *("--separator", "space", "--missing", "drop"),
    ),
    "a printed frame": (FRAME.to_string(),),
    "write.csv": (named('"","a","b","y"', in_quotes(range(1, 6))),),
    "write.csv of some rows": (named('"","a","b","y"', in_quotes([7, 3, 3.1, 12, 40])),),
    "write.csv of names": (named('"","a","b","y"', in_quotes(CARS)),),
    "write.csv without quotes": (named(",a,b,y", range(1, 6)),),
    "to_csv": (FRAME.to_csv(),),
    "write.table": (named('"a","b","y"', in_quotes(range(1, 6)), " "),),
    "write.table, and said so": (named('"a","b","y"', in_quotes(CARS), " "), "--sep", "space"),
    "write.table with commas": (named('"a","b","y"', in_quotes([7, 3, 5, 12, 40])),),
    "write.table with tabs": (named("a,b,y", CARS, "\t"),),
    "write.table without quotes": (named("a,b,y", range(1, 6)),),
    "row names, and said so": (named("a,b,y", [7, 3, 3, 12, 40]), "--row-names"),
    "named row names": (named("car,a,b,y", CARS), "--row-names"),
}


@pytest.mark.parametrize("case", SAME)
def test_same_answer(run, case):
    assert run(*SAME[case]) == run(CLEAN)


@pytest.mark.parametrize("case", ["write.csv", "write.table"])
def test_row_names_above_a_second_table(run, case):
    assert "--rows 5 " in run(SAME[case][0] * 2)[1]


def test_row_names_are_told(run):
    run(*SAME["write.table"])
    assert "first column for the rows' names" in run.err


@pytest.mark.parametrize(
    "text",
    [
        "a,y\n1,2,5\n2,3,25\n3,7,5\n",  # or a decimal comma
        "a,y\n1,2,500.5\n2,3,250.5\n3,7,125.0\n",  # or thousands
        "a,y\n0.5,2,9\n1.5,3,9\n2.5,7,9\n",
        "id,y\n1,2.5,9\n2,3.5,9\n3,7.5,9\n",
    ],
)
def test_a_cell_too_many_in_each_row_is_not_guessed_at(run, text):
    code, message = run(text)
    assert code == Exit.DATA
    assert "--row-names" in message


def test_a_gap_in_aligned_columns_is_an_error(run):
    text = FRAME.mask(FRAME == 8).to_string(index=False, na_rep="")
    assert "line 4 has fewer cells" in run(text, "--missing", "drop")[1]


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        *((encoding, "€") for encoding in ("cp1252", "Windows-1252", "utf-32", "utf-16-be")),
        *(("shift_jis", "表"), ("koi8-r", "цена"), ("cp500", "é"), ("UTF8", "é")),
    ],
)
def test_any_encoding(run, encoding, name):
    content = CLEAN.replace("a", name)
    assert run(content.encode(encoding), "--encoding", encoding) == run(content)


def test_a_windows_file_is_told_its_option(run):
    assert "--encoding cp1252" in run(CLEAN.replace("a", "€").encode("cp1252"))[1]
    assert "--encoding utf-16-le" in run(CLEAN.encode("utf-16-le"))[1]


@pytest.mark.parametrize(
    "options", ["--encoding base64", "--encoding none", "--rows 0", "--na \udcff"], ids=ascii
)
def test_wrong_options(run, options):
    with pytest.raises(SystemExit) as stopped:
        run(CLEAN, *options.split())
    assert stopped.value.code == Exit.USAGE


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.csv", CLEAN)


def tarred(path):
    Path("data.csv").write_text(CLEAN)
    with tarfile.open(path, "w:gz") as archive:
        archive.add("data.csv")


@pytest.mark.parametrize(
    ("name", "write", "says"),
    [
        ("d.xlsx", zipped, "an Excel workbook"),
        ("d.zip", zipped, "a zip archive"),
        ("d.parquet", zipped, "a zip archive"),
        ("d.dta", lambda path: FRAME.to_stata(path, version=114), "a Stata file"),
        ("d.dta", lambda path: FRAME.to_stata(path, version=118), "a Stata file"),
        ("d.feather", FRAME.to_feather, "an Arrow or Feather file"),
        ("d.csv", FRAME.to_parquet, "a Parquet file"),
        ("d.json", FRAME.to_json, "JSON"),
        ("d.pkl", FRAME.to_pickle, "a Python pickle"),
        ("d.npy", lambda path: np.save(path, FRAME), "a NumPy array"),
        ("d.tar.gz", tarred, "a tar archive"),
        ("d.bz2", lambda path: path.write_bytes(bz2.compress(b"a")), "a bzip2 archive"),
        ("d.xz", lambda path: path.write_bytes(lzma.compress(b"a")), "an xz archive"),
        ("d.csv", lambda path: path.write_bytes(gzip.compress(b"a")), "a gzip archive"),
    ],
)
def test_other_formats_are_named(run, name, write, says):
    write(Path(name))
    code, message = run(None, "--encoding", "latin-1", name=name)
    assert code == Exit.DATA
    assert f"{name} is {says}" in message


def test_text_is_read_whatever_its_name(run):
    assert run(CLEAN, name="export.xls") == run(CLEAN)


def with_column(column):
    """Eight rows, in two row groups."""
    table = pa.table({"a": np.arange(8.0), "y": np.sin(np.arange(8)), "c": column})
    pq.write_table(table, "d.parquet", row_group_size=5)


@pytest.mark.parametrize("kind", ["float16", "float32", "float64", "str"])
@pytest.mark.parametrize("marker", ["-999.9", "0.1", "inf"])
def test_a_marker_is_found_in_any_type(run, kind, marker):
    with_column(np.array([1, 4, float(marker), 2, 8, 5, 7, 3]).astype(kind))
    assert run(None, f"--na={marker}", "--missing", "drop", name="d.parquet")["nobs"] == 7


@pytest.mark.parametrize("kind", ["float16", "float32", "float64"])
@pytest.mark.parametrize("option", ["--group", "--cluster"])
def test_nan_is_no_label(run, kind, option):
    with_column(np.array([1, 1, 1, np.nan, 2, 2, 2, -9], kind))
    code, message = run(None, option, "c", name="d.parquet")
    assert code == Exit.DATA
    assert "data row 4: column 'c' has the missing value 'nan'" in message
    found = run(None, option, "c", "--missing", "drop", "--na=-9", name="d.parquet")
    assert list(found["groups"]) == ["1.0", "2.0"] if "groups" in found else found["nobs"] == 6


NOON = datetime.datetime(2024, 1, 31, 12)


@pytest.mark.parametrize(
    ("value", "kind", "label"),
    [
        (7, pa.uint8(), "7"),
        (2**63 - 1, pa.int64(), str(2**63 - 1)),
        (0.1, pa.float32(), "0.1"),
        (True, pa.bool_(), "true"),
        (Decimal("1.50"), pa.decimal128(5, 2), "1.50"),
        (" é", pa.large_string(), "é"),
        ("é", pa.string_view(), "é"),
        ("nan", pa.dictionary(pa.int8(), pa.string()), "nan"),
        (b"\xff", pa.binary(), "\\xff"),
        (NOON.date(), pa.date32(), "2024-01-31"),
        (NOON, pa.timestamp("ns"), "2024-01-31 12:00:00"),
        (NOON.replace(microsecond=50_000), pa.timestamp("us", "UTC"), "2024-01-31 12:00:00.05+00"),
        (NOON.time(), pa.time64("us"), "12:00:00"),
        (uuid.UUID(int=1).bytes, pa.uuid(), str(uuid.UUID(int=1))),
        ([1, 2], pa.list_(pa.int8()), "[1, 2]"),
    ],
)
def test_labels_of_any_type(run, value, kind, label):
    with_column(pa.array([value] * 7 + [None], kind))
    found = run(None, "-g", "c", "--missing", "drop", name="d.parquet")["groups"]
    assert {name: fit["nobs"] for name, fit in found.items()} == {label: 7}


@pytest.mark.parametrize("kind", [pa.int8(), pa.uint64(), pa.decimal128(22, 2), pa.string_view()])
def test_numbers_of_any_type(run, kind):
    values = pa.array([1, 4, None, 2, 8, 5, 7, 3])
    with_column(values.cast(pa.float64()))
    expected = run(None, "--missing", "drop", name="d.parquet")
    with_column(values.cast(kind))
    assert run(None, "--missing", "drop", name="d.parquet") == expected


@pytest.mark.parametrize(
    "times", [pd.to_timedelta([1, 4, 2, 8, 5], "D"), pd.period_range("2020", periods=5, freq="M")]
)
def test_durations_and_periods_are_not_fitted_in_the_writers_unit(run, times):
    FRAME.assign(c=times).to_parquet("d.parquet")
    code, message = run(None, name="d.parquet")
    assert code == Exit.DATA and "'c' holds durations or periods" in message
    assert run(None, "-x", "c", name="d.parquet")["coef"] == run(CLEAN)["coef"]


def test_minus_zero_is_the_label_zero(run):
    FRAME.assign(c=[0.0, -0.0, 0.0, -0.0, 0.0]).to_parquet("d.parquet")
    assert list(run(None, "-g", "c", name="d.parquet")["groups"]) == ["0.0"]


def test_a_cell_that_spells_the_target_is_no_header(run):
    answers = FRAME.assign(ok=list("nnyny")).to_csv(index_label=False)
    assert run(answers, "-x", "ok") == run(CLEAN)


def test_the_first_table_is_never_taken_for_a_title(run):
    second = "\na,y\n1,2\n2,5\n3,4\n"
    named = FRAME.to_csv(index_label=False) + second
    assert "--rows 5" in run(named)[1]
    assert run(named, "--rows", "5") == run(CLEAN)
    code, message = run("a,b,y\nin metres\n" + ROWS + second)
    assert code == Exit.DATA and "data above its header" in message


def test_one_row_may_have_a_name(run):
    assert run("y\nfirst,3\n", "--row-names", "--separator", ",")["coef"] == {"intercept": 3}


def test_a_gap_between_spaces_in_the_first_row_names_its_remedy(run):
    text = "a b y\n9  1\n" + ROWS.replace(",", " ")
    assert "--separator space" in run(text)[1]
    assert run(text, "--separator", "space", "--missing", "drop") == run(CLEAN)
