"""Untidy files give the clean file's answer, or a message that names the cause."""

import gzip
import json
import os
from pathlib import Path

import duckdb
import numpy as np
import pytest

from gpulsq.cli import header, main
from gpulsq.cli import text as text_files
from gpulsq.cli.messages import Exit
from gpulsq.cli.notation import Notation
from tests.commands import CLEAN, ROWS, run

__all__ = ["run"]  # a fixture

GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def parquet(name, query):
    duckdb.connect().execute(f"COPY ({query}) TO ? (FORMAT parquet)", [name])


def test_the_clean_file(run):
    table = np.loadtxt(ROWS.splitlines(), delimiter=",")
    expected = np.linalg.lstsq(np.c_[np.ones(5), table[:, :2]], table[:, 2])[0]
    np.testing.assert_allclose(list(run(CLEAN)["coef"].values()), expected)


SAME = {
    "semicolons": (CLEAN.replace(",", ";"),),
    "tabs": (CLEAN.replace(",", "\t"),),
    "spaces": (CLEAN.replace(",", " "), "--separator", "space"),
    "padded": (CLEAN.replace(",", " , "),),
    "byte-order mark": ("\ufeff" + CLEAN,),
    "letter case": (CLEAN.replace("y", "Y"),),
    "CRLF": (CLEAN.replace("\n", "\r\n"),),
    "no last newline": (CLEAN.rstrip(),),
    "title": ('Sales of y, 2024\n\n"two\nlines",,\n' + CLEAN,),
    "title and CRLF": (("\ufeff\nSales\n\n" + CLEAN).replace("\n", "\r\n"),),
    "blank lines": ("\n" + CLEAN.replace("\n", "\n\n,,\n \t\n"),),
    "separator at the end": (CLEAN.replace("\n", ",\n"),),
    "separator at the rows' end": ("a,b,y\n" + ROWS.replace("\n", ",\n"),),
    "quoted": ('"' + CLEAN.rstrip().replace(",", '","').replace("\n", '"\n"') + '"',),
    "spaces around quotes": (
        '"' + CLEAN.rstrip().replace(",", '" , "').replace("\n", '" \n"') + '"',
    ),
    "quotes in a title": ('"Big" sales\n' + CLEAN,),
    "inches": ("a,b,y,n\n" + ROWS.replace("\n", ',5" nail\n'), "-x", "n"),
    "NUL": ("n,a,b,y\n" + "".join(f"x\0,{row}\n" for row in ROWS.split()), "-x", "n"),
    "infinite marker": (CLEAN + "1,inf,1\n", "--missing=drop", "--na=inf"),
    "minus sign": (CLEAN.replace("-", "\N{MINUS SIGN}"),),
    "gzip": (gzip.compress(CLEAN.encode()),),
    "UTF-16": (CLEAN.encode("utf-16"), "--encoding", "utf-16"),
    "decimal commas": (GERMAN, "--decimal", ","),
    "thousands": (GERMAN.replace("1234", "1.234"), "--decimal", ",", "--thousands", "."),
    "thin spaces": (CLEAN.replace("1234", "1\u202f234"), "--thousands", "space"),
    "line breaks in cells": ("a,b,y,n\n" + ROWS.replace("\n", ',"\n9,9,9,x\n"\n'), "-x", "n"),
    "unused twins": ("a,b,y,n,n\n" + ROWS.replace("\n", ",p,q\n"), "-x", "n"),
    "unnamed": ("a,b,y,\n" + ROWS.replace("\n", ",9\n"), "-x", ""),
    "markers": (
        CLEAN + "NA,1,1\n1,,1\n1,1,NaN\n1,?,1\n-99.0,1,1\n",
        "--missing=drop",
        "--na=?",
        "--na=-99",
    ),
}


@pytest.mark.parametrize("case", SAME)
def test_same_answer(run, case):
    assert run(*SAME[case]) == run(CLEAN)


REFUSED = {
    "empty": ("is empty", ""),
    "only a header": ("no rows", "a,b,y\n"),
    "no header": ("--no-header", ROWS),
    "header in the middle": ("above its header", "9,9,9\n" + CLEAN),
    "text": ("data row 6: column 'b' has 'oops'", CLEAN + "1,oops,1\n"),
    "text is no gap": ("column 'b' has 'oops'", CLEAN + "1,oops,1\n", "--missing", "drop"),
    "underscore": ("column 'a' has '2024_01'", CLEAN + "2024_01,1,1\n"),
    "FALSE among numbers": ("column 'a' has 'FALSE'", CLEAN + "FALSE,1,1\n"),
    "pandas' index": ("--exclude 'Unnamed: 0'", "Unnamed: 0,b,y\n" + ROWS),
    "skip past the end": ("is empty below", CLEAN, "--skip", "9" * 18),
    "comment": ("column 'a' has '#1'", CLEAN + "#1,1,1\n"),
    "infinite": ("column 'y' has '1e999'", CLEAN + "1,1,1e999\n"),
    "marker": ("column 'a' has the missing value 'NA'", CLEAN + "NA,NA,NA\n"),
    "empty cell": ("column 'a' is empty. Pass --missing drop", CLEAN + ",1,1\n"),
    "only gaps": ("no rows", "a,y\n1,\n2,NA\n", "--missing", "drop"),
    "decimal commas": ("--decimal ','", GERMAN),
    "bare decimal commas": ("--decimal ','", CLEAN.replace(".", ",")),
    "point among commas": ("'1.5'", GERMAN + "1;1.5;1\n", "--decimal", ","),
    "thousands": ("--thousands", CLEAN + '1,"1,234",1\n'),
    "not thousands": ("'1,5'", CLEAN + '1,"1,5",1\n', "--thousands", ","),
    "point or thousands": ("--decimal", "a;y\n1;1.234\n2;987\n3;12.500\n"),
    "point in an unused column": ("'1.234'", "a;y;v\n1;1.234;1.5\n2;987;1.5\n", "-x", "v"),
    "short row": ("this row has 2", CLEAN + "1,1\n" + ROWS, "--missing", "drop"),
    "short in an unused column": ("this row has 3", "a,b,y,n\n1,2,3,x\n1,2,3", "-x", "n"),
    "long row": ("this row has 4", CLEAN + "1,1,1,1\n"),
    "longer row": ("line 7 has more cells", CLEAN + "1,1,1,,1\n"),
    "open quote": ("quote", 'a,y,n\n1,2,x\n2,3,"x\n3,5,x\n', "-x", "n"),
    "cut gzip": ("cut short", gzip.compress(CLEAN.encode())[:-9]),
    "twins": ("2 columns named 'a'", "a,a,y\n" + ROWS),
    "unnamed": ("column 2 has no name", "a,,y\n" + ROWS),
    "unnamed measurements": ("column 1 has no name", ",y\n0.5,1\n1.5,2\n2,4\n"),
    "row of units": ("only gives units", "a,b,y\nkg,m,s\n" + ROWS),
    "brackets": ("minus sign first", CLEAN + "1,(2.5),1\n"),
    "currency": ("currency", CLEAN + "1,€2.5,1\n"),
    "open quote in the header": (
        "line 1 has a quote",
        'a,y,"n\n1,2,x\n2,3,"x"\n3,5,x\n',
        "-f",
        "a",
    ),
    "text after a quote": ("line 7 has a quote", CLEAN + '"1"2,1,1\n'),
    "byte-order mark in a row": ("column 'a' has", "a,b,y\n\ufeff" + ROWS),
    "Latin-1": ("--encoding", ("é" + CLEAN).encode("latin-1")),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(run, case):
    says, *arguments = REFUSED[case]
    code, message = run(*arguments)
    assert code == Exit.DATA
    assert says in message


def test_late_surprises(run):
    start = "a,y\n" + "0,1\n" * 140_000
    assert run(start + "0.5,2\n")["coef"] == pytest.approx({"intercept": 1, "a": 2})
    assert "data row 140,001: column 'a' has 'x'" in run(start + "x,2\n")[1]
    assert "--encoding" in run(start.encode() + b"\xe9,2\n")[1]
    assert run(gzip.compress(start.encode())[:-4])[0] == Exit.DATA


def test_a_late_line_break_in_a_cell_neither_loses_nor_repeats_rows(run):
    rows = "".join(f"{at},{at % 7},{'n' * 200}\n" for at in range(1000)) * 90
    found = run("a,y,n\n" + rows + '1,2,"x\n3,4,x"\n' + rows, "-x", "n")
    assert found["nobs"] == 180_001


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("before", ["x", '"line\nbreak"'])
@pytest.mark.parametrize("row", ['"x,2,3,x', 'x,2,3,"x', 'x,2,3,x,"'])
def test_an_open_quote_never_swallows_rows(run, pack, before, row):
    rows = "x,1,2,x\nx,3,5,x\n"
    text = f"m,a,y,n\n{rows}{before},4,4,x\n{row}\n{rows}"
    assert run(pack(text.encode()), "-f", "a", "--missing", "drop")[0] == Exit.DATA


def test_what_is_left_out_is_told(run):
    run("Title\n" + CLEAN + "1,,1\n,,\n\n", "--missing", "drop")
    assert "skipped 1 row(s) of empty cells" in run.err
    assert "skipped 1 line" in run.err
    assert "'b' is missing in 1 of 6 rows" in run.err
    run('y\n1\n""\n4\n')
    assert "skipped 1 row(s) of empty cells" in run.err


CAPTIONED = "n,a,b,y\n" + "".join(f"Total Recall,{row}\n" for row in ROWS.split())


@pytest.mark.parametrize(
    ("says", "text"),
    [
        ("last row of data.csv is the sum", CLEAN + "15,1242.8,16.75\n"),
        ("last row of data.csv is the sum", CLEAN + "3,248.55,16.75\n"),
        ("first row of data.csv is the sum", "a,b,y\n15,1242.8,16.75\n" + ROWS),
        ("data row 6 is a total", CAPTIONED + "North Total,9,9,9\nx,1,2,3\n"),
        ("data row 6 is a total", CAPTIONED + "SUBTOTAL:,9,9,9\n"),
    ],
)
def test_totals_are_refused_unless_they_are_data(run, says, text):
    options = ["-f", "a,b"]
    code, message = run(text, *options)
    assert code == Exit.DATA
    assert says in message
    assert "--keep-totals" in message
    assert run(text, *options, "--keep-totals")["nobs"] == text.count("\n") - 1


def test_what_is_no_total(run):
    assert run(CAPTIONED, "-x", "n") == run(CLEAN)
    assert not run.err
    assert run("a,b,y\n2020,1,5\n2021,0,2\n2020,0,3\n2021,0,7\n2020,0,4\n2021,1,1\n")["nobs"] == 6
    weighted = "n,a,b,y,w\n" + "".join(f"x,{row},1\n" for row in ROWS.split())
    assert run(weighted + "Total,15,1242.8,16.75,0\n", "-x", "n", "-w", "w")["nobs"] == 5


def test_true_and_false(run):
    text = "a,y\n{0},1\n{1},3\n{0},2\nNA,7\n{1},5\n"
    expected = run(text.format(0, 1), "--missing", "drop")
    assert run(text.format("False", "TRUE"), "--missing", "drop") == expected


@pytest.mark.parametrize("name", ["data.gzip", "data.csv"])
def test_a_misnamed_file_is_told_what_name_it_needs(run, name):
    assert "must end in" in run(gzip.compress(CLEAN.encode()), name=name)[1]


def test_labels_spelt_in_two_ways(run):
    rows = "".join(f"{row},{{0}}\n" for row in ROWS.split())
    text = "a,b,y,g\n" + "".join(map(rows.format, ["é", "e\u0301 ", "É"]))
    found = run(text, "-g", "g", "--exact-labels")
    assert {label: fit["nobs"] for label, fit in found["groups"].items()} == {"É": 5, "é": 10}
    assert "both 'É' and 'é'" in run(text, "-g", "g")[1]
    for other in ("7.0", "7\t", "7\0"):
        text = "a,b,y,g\n" + "".join(map(rows.format, ["7", "8", other]))
        assert f"both '7' and {other!r}" in run(text, "--cluster", "g")[1]


def test_names(run):
    found = run('"Größe, ""net""",e\u0301\'); DROP TABLE t; --,y\n' + ROWS)
    assert list(found["coef"]) == ["intercept", 'Größe, "net"', "é'); DROP TABLE t; --"]
    assert list(run(None, "-f", 'Größe, "net"')["coef"])[1:] == ['Größe, "net"']
    assert list(run("a,A,y\n" + ROWS)["coef"])[1:] == ["a", "A"]
    assert "--no-intercept" in run("intercept,b,y\n" + ROWS)[1]
    assert list(run(None, "--no-intercept")["coef"]) == ["intercept", "b"]


def test_no_header(run, capsys):
    expected = list(run(CLEAN)["coef"].values())
    for text, options in ((ROWS, "--no-header -t column3"), ("0,1,2\n" + ROWS, "--skip 0 -t 2")):
        Path("bare.csv").write_text(text)
        assert main(["fit", "bare.csv", "--json", *options.split()]) == 0
        (found,) = json.loads(capsys.readouterr().out).values()
        assert list(found["coef"].values()) == expected


@pytest.mark.parametrize("name", ["d[1].csv", "d?.csv", "*.csv", 'it\'s "é".csv', "c0=9/d.csv"])
def test_file_names_are_taken_as_they_are(run, name):
    os.mkdir("c0=9")
    Path("d1.csv").write_text(CLEAN + "9,9,9\n")
    assert run(CLEAN, name=name) == run(CLEAN)


def test_globs(run):
    expected = run(CLEAN + "6,7,8\n" + "9,1,2\n")
    Path("part1").write_text(CLEAN)
    Path("part2").write_text("Title\ny;b;a\n8;7;6\n")
    parquet("part3.parquet", "SELECT 1 AS b, 9 AS a, 2 AS y")
    assert run(None, name="part*") == expected
    Path("part4").write_text("a,b,y,extra\n")
    assert "only one has 'extra'" in run(None, name="part*")[1]
    assert run(None, "-f", "a,b", name="part*") == expected
    assert main(["fit", "part1", "part*", "-t", "y"]) == Exit.USAGE


@pytest.mark.parametrize("name", ["absent*.csv", ".", "-", "scheme://bucket/data.csv"])
def test_only_local_files_are_read(run, name):
    assert run(None, name=name)[0] == Exit.FILE


def test_parquet(run):
    expected = run(CLEAN)
    parquet(
        "d.parquet", "SELECT {p: [1], q: 2} s, a::TEXT a, b::DECIMAL(9, 2) b, y FROM 'data.csv'"
    )
    assert run(None, "-x", "s", name="d.parquet") == expected
    assert "column 's' has" in run(None, name="d.parquet")[1]
    parquet("d.parquet", "SELECT nullif(a, 4) AS a, DATE '2024-01-31' AS day, y FROM 'data.csv'")
    assert "column 'day' has '2024-01-31'" in run(None, name="d.parquet")[1]
    assert "data row 4: column 'a' is empty" in run(None, "-f", "a", name="d.parquet")[1]
    assert run(None, "-f", "a", "--missing", "drop", name="d.parquet")["nobs"] == 4
    parquet("i.parquet", "SELECT *, a * a AS __index_level_0__ FROM 'data.csv'")
    assert "--exclude '__index_level_0__'" in run(None, name="i.parquet")[1]
    assert run(None, "-x", "__index_level_0__", name="i.parquet") == expected
    assert run(Path("d.parquet").read_bytes()[:-20], name="d.parquet")[0] == Exit.DATA


def test_single_precision_rounding_is_not_fitted(run):
    columns = "sin(range)::FLOAT c, (sin(range) + 273.15)::FLOAT k, cos(range) y"
    parquet("d.parquet", f"SELECT {columns} FROM range(500)")
    assert run(None, name="d.parquet")["rank"] == 2


def test_a_wide_file(run):
    table = np.random.default_rng(0).normal(size=(90, 61))
    np.savetxt(
        "wide",
        table,
        delimiter=",",
        comments="",
        header=",".join(f"x{j}" for j in range(60)) + ",y",
    )
    found = run(None, "--no-intercept", name="wide")["coef"]
    np.testing.assert_allclose(
        list(found.values()), np.linalg.lstsq(table[:, :60], table[:, 60])[0]
    )


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "row",
    [
        *(
            f"1,{cell},2,n"
            for cell in ("", "NA", "1_0", " 1.5 ", '"1.5"', "-99", "1e999", "0x10", "true", "1,5")
        ),
        "9007199254740993,4.9e-324,0.1000000000000000055511151231257827,n",
        *(",,,", " ", "1,2,3", "1,2,3,n,", "1,2,3,Total", '1,2,3,"\n"'),
    ],
)
def test_presuming_numbers_from_the_first_rows_changes_nothing(run, monkeypatch, row, ending):
    monkeypatch.setattr(header, "SAMPLE_CHARACTERS", 1)
    plain = (ROWS * 4).replace("\n", ",n\n")
    content = f"a_1,b,y,n\n{plain}{row}\n{plain}".replace("\n", ending)
    options = ("-x", "n", "--missing", "drop", "--na=-99", "--cov", "HC1")
    presumed = run(content, *options), run.err
    monkeypatch.setattr(text_files, "are_plain", lambda cells: False)
    assert presumed == (run(content, *options), run.err)


def test_plain_numbers_are_not_read_as_text(run, monkeypatch):
    monkeypatch.delattr(Notation, "numbers")
    assert run(CLEAN + "NA,1,1\n", "--missing", "drop")["nobs"] == 5


def test_bad_bytes_in_an_unused_column_are_an_error(run):
    content = b"a,b,n,y\n" + b"1,2,n,3\n2,1,n,5\n" * 30_000 + b"1,1,\xff,1\n"
    assert run(content, "-x", "n", "--keep-totals")[0] == Exit.DATA
