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
        ("1,2\n,\n3,4\n", "skip_empty_rows", ["--skip-empty-rows"], [[1, 2], [3, 4]]),
        ('id,a,b\n"x,\ny",1,2\nz,3,4\n', '"a", "b"', ["--columns", "b,a"], [[2, 1], [4, 3]]),
        ("a\n18446744073709551615\n", "give a dtype", ["--dtype", "u64"], [2**64 - 1]),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(hg, content, cause, options, expected):
    save(content)
    hg.refuses(cause, "a.csv")
    hg.check(np.array(expected), "a.csv", *options)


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


@pytest.mark.parametrize("row", ["#DIV/0!,2", "#REF!,#NAME?", "#7,2", "x,2", "NA,NA"])
def test_a_damaged_first_row_is_not_skipped(hg, row):
    save(row + "\n3,4\n5,6\n")
    hg.refuses("line 1", "a.csv")
