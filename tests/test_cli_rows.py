"""Every row of a file is fitted, counted as dropped, or an error."""

import csv
import gzip
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulsq.cli import header, main, text
from gpulsq.cli.messages import Exit
from gpulsq.cli.records import Grid
from tests.commands import CLEAN, ROWS, run

__all__ = ["run"]  # a fixture

NOTES = ["x", "", "café", "a, b", 'say "hi"', "two\nlines", "\n", ",", '"', "\n9,9,9,x\n"]


def use_blocks_of(monkeypatch, characters):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", characters)
    monkeypatch.setattr(text, "CHARACTERS_A_COLUMN", 0)
    monkeypatch.setattr(header, "SAMPLE_CHARACTERS", 1)


def written(rows, ending="\n", **options):
    file = io.StringIO(newline="")
    csv.writer(file, lineterminator="\r\n", **options).writerows(rows)
    return file.getvalue().replace("\r\n", ending)


@settings(max_examples=150)
@given(
    notes=st.lists(st.sampled_from(NOTES), min_size=1, max_size=4),
    seed=st.integers(0, 2**32),
    block=st.integers(1, 300),
    damage=st.sampled_from(
        [b"", b",", b",7,7", b'"', b'""', b',"', b"\xff", b"\0", b"\n", b"\r", b"x"]
    ),
    cut=st.integers(0, 3),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\r\r\n"]),
    encoding=st.sampled_from(["utf-8", "latin-1", "utf-16-le"]),
    pack=st.sampled_from([bytes, gzip.compress]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_file_with_one_damaged_row_is_never_fitted_with_fewer_rows(
    run, monkeypatch, notes, seed, block, damage, cut, ending, encoding, pack, quoting
):
    use_blocks_of(monkeypatch, block)
    random, count = np.random.default_rng(seed), 30
    order = random.permutation(4)
    rows = [["m", "a", "y", "n"]] + [
        [notes[at % len(notes)], 100 + at, 100 + at * at % 17, notes[random.integers(len(notes))]]
        for at in range(count)
    ]
    lines = [written([[row[at] for at in order]], ending, quoting=quoting) for row in rows]
    lines = [line.encode(encoding) for line in lines]
    options = ("-f", "a", "--encoding", encoding, "--keep-totals")
    assert run(pack(b"".join(lines)), *options)["nobs"] == count

    row = random.integers(1, count + 1)
    offset = random.integers(len(lines[row]))
    if encoding == "utf-16-le":
        offset, cut, damage = offset // 2 * 2, 2 * cut, damage.decode("latin-1").encode(encoding)
    lines[row] = lines[row][:offset] + damage + lines[row][offset + cut :]
    found = run(pack(b"".join(lines)), *options)
    assert found[0] == Exit.DATA if isinstance(found, tuple) else found["nobs"] >= count


@settings(max_examples=400)
@given(
    pieces=st.lists(
        st.sampled_from(["1,2\n", "a,b\n", '"a\nb",c\n', *'a1,"\n\0\ufeff', '""']), max_size=14
    ),
    block=st.integers(1, 40),
)
def test_rows_are_those_of_pythons_strict_reader_wherever_blocks_end(pieces, block):
    content, expected, whole = "".join(pieces), [], True
    try:
        for row in csv.reader(io.StringIO(content + "\n"), strict=True):
            if "".join(row).strip():
                if len(row) < 2 or "".join(row[2:]).strip():
                    raise csv.Error
                expected.append(tuple(row[:2]))
    except csv.Error:
        whole = False
    found, fault = [], None
    for job in Grid(",", 2, 2, 2).blocks(io.StringIO(content), 1, block):
        cells = job()
        found += zip(*(column.to_pylist() for column in cells.columns.values()), strict=True)
        if fault := cells.fault:
            break
    assert (found, fault is None) == (expected, whole)


@pytest.mark.parametrize(
    ("cell", "says"), [(b"1,2,3", "line 125002 has more"), (b"\x81", "is not"), (b'"1', "quote")]
)
@pytest.mark.parametrize("form", ["plain", "gzip", "cp1252", "CRLF"])
def test_a_bad_row_after_byte_8_000_000_is_an_error(run, cell, says, form):
    ending = b"\r\n" if form == "CRLF" else b"\n"
    rows = [b"%031d,%0*d%s" % (at % 7, 32 - len(ending), at % 5, ending) for at in range(35)]
    rows = (rows * 3700)[:127_000]
    rows[0] = rows[0][4:]  # with CRLF, one then lies across that byte
    rows[125_000] = cell.ljust(31) + rows[1][31:]
    content = b"a,y" + ending + b"".join(rows)
    assert form != "CRLF" or content[7_999_999:8_000_001] == ending
    content = gzip.compress(content, 1) if form == "gzip" else content
    code, message = run(content, "--encoding", "cp1252" if form == "cp1252" else "utf-8")
    assert code == Exit.DATA
    assert says in message


@pytest.mark.parametrize("options", [(), ("--rows", "10")])
def test_a_wrong_checksum_is_an_error(run, options):
    packed = bytearray(gzip.compress((CLEAN + ROWS * 200_000).encode(), 1))
    packed[-8] ^= 1
    code, message = run(bytes(packed), *options)
    assert code == Exit.DATA
    assert "damaged" in message


def test_gzip_in_several_members(run):
    assert run(gzip.compress(CLEAN.encode()) + gzip.compress(ROWS.encode())) == run(CLEAN + ROWS)


def test_ten_megabytes_from_pandas_with_cells_of_several_lines(run):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(40_000, 2)), columns=["a", "y"])
    frame["n"] = random.choice([f"{note}\n1,2,3\n{'w' * 200}" for note in NOTES], len(frame))
    found = run(frame.to_csv(index=False), "-x", "n")
    assert found["nobs"] == len(frame)
    assert list(found["coef"].values()) == pytest.approx(np.polyfit(frame.a, frame.y, 1)[::-1])


@pytest.mark.parametrize("notes", [['"', '"', "x", "x", "x"], ['"x', "x", '5"', "x", '6"']])
def test_stray_quotes_that_pair_off_do_not_swallow_rows(run, notes):
    rows = "".join(f"{row},{note}\n" for row, note in zip(ROWS.split(), notes, strict=True))
    code, message = run("a,b,y,n\n" + rows, "-x", "n")
    assert code == Exit.DATA
    assert "stray quotes" in message


def test_a_proper_cell_that_looks_like_rows_is_told(run):
    assert run("a,b,y,n\n" + ROWS.replace("\n", ',"x\n7,8,9,x"\n'), "-x", "n")["nobs"] == 5
    assert "line 2 join lines that look like rows" in run.err


SECOND_TABLES = [
    "\nc,d\n1,2\n",
    "\nc,d,e,f\n1,2,3,4\n",
    CLEAN,
    "\n" + CLEAN,
    ",,\nCosts,,\nc,d,e\n1,2,3\n",
    "\nCosts\n\n" + CLEAN,
    "\nregion,2023,2024\nNorth,1,2\n",
    '\nSource: "the books\n',
]


@pytest.mark.parametrize("missing", ["raise", "drop"])
@pytest.mark.parametrize("below", SECOND_TABLES)
def test_a_second_table_is_an_error_that_names_rows(run, below, missing):
    code, message = run(CLEAN + below, "--missing", missing)
    assert code == Exit.DATA
    assert "--rows 5 " in message
    assert run(CLEAN + below, "--rows", "5") == run(CLEAN)


def test_a_repeated_header_of_years_is_no_row(run, capsys):
    table = "n,2023,y\n" + ROWS
    Path("years.csv").write_text(table.replace("y", "2024") + table.replace("y", "2025"))
    assert main(["fit", "years.csv", "-t", "2024", "-x", "n"]) == Exit.DATA
    assert "--rows 5 " in capsys.readouterr().err


@pytest.mark.parametrize("block", [1, 20, 1000])
def test_rows_counts_rows_of_data_in_each_file(run, monkeypatch, block):
    use_blocks_of(monkeypatch, block)
    expected = run(CLEAN + ROWS)
    Path("part.csv").write_text("Title\n" + CLEAN.replace("\n", "\n\n") + "9,9,9\n")
    pd.read_csv("data.csv").to_parquet("part.parquet")
    assert run(None, "--rows", "5", name="part.*") == expected
    assert run(None, "--rows", "11") == expected


def test_a_damaged_parquet_page_is_an_error(run):
    table = pa.table({"a": np.arange(1000.0), "y": np.sin(np.arange(1000))})
    pq.write_table(table, "d.parquet", compression="none", write_page_checksum=True)
    content = bytearray(Path("d.parquet").read_bytes())
    content[500] ^= 1
    assert run(bytes(content), name="d.parquet")[0] == Exit.DATA
