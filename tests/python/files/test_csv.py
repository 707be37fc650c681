"""CSV and TSV, as people and spreadsheets save them."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

CLEAN = np.array([[1.5, -2, 3], [4, 5.25, 6], [7, 8, 9e-3]])
BODY = "1.5,-2,3\n4,5.25,6\n7,8,9e-3\n"
NAMED = "a,b,c\n" + BODY
GERMAN = NAMED.replace(",", ";").replace(".", ",")
SAME = {
    "bare": BODY.rstrip(),
    "crlf": NAMED.replace("\n", "\r\n"),
    "cr": NAMED.replace("\n", "\r"),
    "bom": "\ufeff" + BODY,
    "utf-16": NAMED.replace(",", "\t").encode("utf-16"),
    "gzip members": gzip.compress(NAMED[:9].encode()) + gzip.compress(NAMED[9:].encode()),
    "pipes": NAMED.replace(",", "|"),
    "blanks": NAMED.replace(",", "   "),
    "quoted among blanks": '"1.5" -2 3\n"4" 5.25 6\n"7" 8 9e-3\n',
    "padded": NAMED.replace(",", " , "),
    "decimal commas": GERMAN,
    "quoted decimal commas": '"1,5",-2,3\n4,"5,25",6\n7,8,"0,009"\n',
    "hint": "sep=;\n" + GERMAN,
    "title": "Features, 2024\n\n" + NAMED,
    "padded title": "Features,,\n,,\n" + NAMED,
    "title alone": "Features\n" + BODY,
    "comments": "# made by hand\n# a,b,c\n" + BODY,
    "blank lines": "\n" + NAMED.replace("\n", "\n\n") + ",,\n",
    "trailing separators": NAMED.replace("\n", ",\n"),
    "R": '"a","b","c"\n"1",1.5,-2,3\n"2",4,5.25,6\n"3",7,8,9e-3\n',
}


def save(content):
    Path("a.csv").write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_every_spelling_gives_the_clean_result(hg, content):
    save(content)
    hg.check(CLEAN, "a.csv")


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("names", [None, list("abcdef")])
@pytest.mark.parametrize("style", [{}, {"sep": ";", "decimal": ","}, {"sep": "\t"}])
def test_pandas(hg, x, index, names, style):
    pd.DataFrame(x, columns=names).to_csv("a.csv.gz", index=index, **style)
    hg.check(x, "a.csv.gz", "--dtype", "float32")


@pytest.mark.parametrize(
    "content, cause, options, expected",
    [
        ("0,1\n2,3\n", "set header", ["--header", "false"], [[0, 1], [2, 3]]),
        ("0,1\n2,3\n", "set header", ["--header", "true"], [[2, 3]]),
        ("a;b\n1,234;5\n", "set decimal", ["--decimal", ","], [[1.234, 5]]),
        ("a;b\n1,234;5\n", "set decimal", ["--decimal", "."], [[1234, 5]]),
        ("size\n1,5\n2,25\n", "set decimal", ["--decimal", ","], [1.5, 2.25]),
        ("1,5\n2,05\n", "set decimal", ["--decimal", ","], [1.5, 2.05]),
        ("1,5\n2,25e-3\n", "set decimal", ["--decimal", ","], [1.5, 2.25e-3]),
        ("1.234,5\n2,05\n", "set decimal", ["--decimal", ","], [1234.5, 2.05]),
        ("2019,2020\n1.5,2.5\n3,4.5\n", "set header", ["--header", "true"], [[1.5, 2.5], [3, 4.5]]),
        ("400,410\n1.5,2.5\n", "set header", ["--header", "false"], [[400, 410], [1.5, 2.5]]),
        ("0\n0.5\n", "set header", ["--header", "false"], [0, 0.5]),
        ("a,0\nb,0.5\n", "set header", ["--header", "false"], [0, 0.5]),
        ("Sizes\nx\n1\n2\n", "set skip_lines", ["--skip-lines", "1"], [1, 2]),
        ("Sizes,\n1,2\n3,4\n", "set skip_lines", ["--skip-lines", "1"], [[1, 2], [3, 4]]),
        ("# note\n,\n5,2.5\n", "skip_empty_rows", ["--skip-empty-rows"], [[5, 2.5]]),
        ("1,2\n,\n3,4\n", "skip_empty_rows", ["--skip-empty-rows"], [[1, 2], [3, 4]]),
        ('id,a,b\n"x,\ny",1,2\nz,3,4\n', '"a", "b"', ["--columns", "b,a"], [[2, 1], [4, 3]]),
        ("a\n18446744073709551615\n", "give a dtype", ["--dtype", "u64"], [2**64 - 1]),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(hg, content, cause, options, expected):
    save(content)
    hg.refuses(cause, "a.csv")
    hg.check(np.array(expected), "a.csv", *options)


def test_a_column_may_be_named_in_another_letter_case(hg):
    save("SKU,Width,HEIGHT\n7,1,2\nb,3,4\n")
    hg.check(np.array([[2, 1], [4, 3]]), "a.csv", "--id-column", "sku", "--columns", "height,width")
    hg.check(np.array([[1, 2], [3, 4]]), "a.csv", "--id-column", "sku")
    save("Size,SIZE\n1,2\n")
    hg.check(np.array([2]), "a.csv", "--key", "SIZE")
    hg.refuses("2 columns are named", "a.csv", "--key", "size")


def test_faults_far_into_a_file_are_placed(hg):
    table = np.arange(5, 300_005).reshape(-1, 3)
    text = "".join(f"{a},{b},{c}\r\n" for a, b, c in table)
    save(text)
    hg.check(table, "a.csv")
    save(text + "1,2,0.5")
    hg.check(np.vstack([table, [1, 2, 0.5]]), "a.csv")
    for line, cause in [("1,2", ": ragged"), ("1,,2", ', column "1": "" is a'), ("1,2,x", ", col")]:
        save(text + line)
        hg.refuses(f"line 100001{cause}", "a.csv")
    save(gzip.compress(text.encode())[:-100])
    hg.refuses("truncated", "a.csv")
    save("1" * (17 << 20))
    hg.refuses("over the limit", "a.csv")


@pytest.mark.parametrize("row", ["#DIV/0!,2", "#REF!,#NAME?", "#7,2", "x,2", "NA,NA", "x,"])
def test_a_damaged_first_row_is_not_skipped(hg, row):
    save(row + "\n3.5,4.5\n5.5,6.5\n")
    hg.refuses("line 1", "a.csv")
    save("a,b\n" + row + "\n3.5,4.5\n5.5,6.5\n")
    hg.refuses("line 2", "a.csv")


INDEXES = {
    "counted": None,
    "labels": list("abcd"),
    "named": pd.Index(["#1", "#2", "#3", "#4"], name="id"),
    "dates": pd.date_range("2020", periods=4),
}


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
@pytest.mark.parametrize("names", [["x"], ["x", "y"]])
def test_a_first_row_of_missing_values_is_a_row(hg, x, index, names):
    frame = pd.DataFrame(x[:4, : len(names)].astype(float), index, names).diff()
    picked = ["--columns", ",".join(names)]
    for spelling in ["", "NA"]:
        frame.to_csv("a.csv", na_rep=spelling)
        hg.refuses(f'line 2, column "x": "{spelling}" is a missing value', "a.csv", *picked)
    frame.to_csv("a.csv", na_rep="nan")
    hg.check(frame.to_numpy(), "a.csv", *picked)


@pytest.mark.parametrize(
    "content, cause",
    [
        ("x,y,label\n,,cat\n1,2,dog\n3,4,cat\n", 'line 2, column "x"'),
        ("x\nerr\n1\n2\n3\n", 'line 2, "err", could be a damaged row'),
        ("x,y,z\nerr\n1,2,3\n4,5,6\n", 'line 2, "err", could be a damaged row'),
        ("x,5,\n1,2,3\n4,5,6\n", 'line 1, "x,5,", could be a title or a row'),
        ("a,\nb,1.5\nc,2.5\n", 'line 1, "a,", could be a title or a row'),
    ],
)
def test_no_row_is_taken_for_a_title(hg, content, cause):
    save(content)
    hg.refuses(cause, "a.csv", "--key", "x")


@pytest.mark.parametrize(
    "content, expected",
    [
        (",x\n0,1.5\n1,2.5\n", [1.5, 2.5]),
        ("Sizes\n\nx\n1\n2\n", [1, 2]),
        ('x,note\n1,a\n2,"b\n', [1, 2]),
        ("Sizes,\nid,x\na,1\nb,2\n", [1, 2]),
        ("0,0\n1.5,2.5\n", [[0, 0], [1.5, 2.5]]),
    ],
)
def test_what_is_beyond_doubt_needs_no_option(hg, content, expected):
    save(content)
    hg.check(np.array(expected), "a.csv")


@pytest.mark.parametrize(
    "content, count, line",
    [("a,b\n1,2\n,\n\n,\n", 2, 3), ('a\n1\n""\n', 1, 3), ("a\n\n1\n\n", 2, 2)],
)
def test_skipped_empty_rows_are_counted_in_a_warning(hg, content, count, line):
    save(content)
    done = hg.run("gather", "a.csv", "--ids", 0)
    assert done.returncode == 0 and "set skip_empty_rows" in done.stderr
    assert f"a.csv: {count} empty row(s) skipped, the first in line {line}." in done.stderr
    assert hg.run("gather", "a.csv", "--ids", 0, "--skip-empty-rows").stderr == ""


@pytest.mark.parametrize(
    "content, cause",
    [
        ('text,emb\na,"[0.5, 1.5]"\nb,"[2.5, 3.5]"\n', '"[0.5, 1.5]" is a list in a cell'),
        ("name,kind\nann,cat\nbo,dog\n", "is not a number"),
        ("[[1,2,3],\n[4,5,6]]\n", "this is JSON"),
        ('{"emb": [1, NaN]}\n{"emb": [3, 4]}\n', "this is JSON"),
        ('x,note\n1,a\n2,b\n3,"c\n4,d\n', "line 4: a quote never closes"),
    ],
)
def test_an_error_names_the_true_cause(hg, content, cause):
    save(content)
    hg.refuses(cause, "a.csv")
    assert "skip_lines" not in hg.run("info", "a.csv").stderr


@pytest.mark.parametrize(
    "content, fill, expected",
    [
        ("a,b\n1,\nNA,2\n", "-1", [[1, -1], [-1, 2]]),
        ("a,b\n1,\n,\n3,2\n", "nan", [[1, np.nan], [np.nan, np.nan], [3, 2]]),
        ("a,b\n1,2\n", "nan", [[1, 2]]),
        ('a\n1.5\n\n""\n2\n', "0", [1.5, 0, 0, 2]),
    ],
)
def test_fill(hg, content, fill, expected):
    save(content)
    hg.check(np.array(expected), "a.csv", "--fill", fill)


def test_records_and_cells_follow_one_rule_for_quotes(hg):
    notes = ['5" nail', '(see "x', '"a,\n""b"""', ' "c,d" ', "\U0001f600" * 7] * 9000
    text = "note,x\n" + "".join(f"{note},{row}\n" for row, note in enumerate(notes))
    for encoding in ["utf-8", "utf-16"]:
        save(text.encode(encoding))
        hg.check(np.arange(len(notes)), "a.csv")
    assert 'column(s) "note" left out' in hg.run("gather", "a.csv", "--ids", 0).stderr


def test_quotes_that_swallow_rows_give_a_warning(hg):
    save('word,x\na,1\n",2\nb,3\n",4\n')
    assert "line 3: a quoted cell runs on" in hg.run("gather", "a.csv", "--ids", 0).stderr


@pytest.mark.parametrize("title", ["", "Prices, 2024\n\n", "Prices,,\n"])
def test_ids_that_are_words_and_numbers_are_no_titles(hg, title):
    save(title + "item,a,b\nsku,,1\n,,\n007,2,3\n9,4,5\n")
    hg.check(np.array([[0, 1], [2, 3], [4, 5]]), "a.csv", "--id-column", "item", "--fill", 0)


def test_a_last_row_of_totals_gives_a_warning(hg):
    for text, is_total in [
        ("item,x\na,1\nb,2\nTotal,3\n", True),
        ("item,x\ntotal,1\nb,2\n", False),
    ]:
        save(text)
        said = hg.run("gather", "a.csv", "--id-column", "item", "--ids", 0).stderr
        assert ("line 4 looks like a total" in said) == is_total == bool(said)
