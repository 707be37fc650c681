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
    "banner": "######\n# made by hand\n######\n" + BODY,
    "blank lines": "\n" + NAMED.replace("\n", "\n\n"),
    "spaced commas": BODY.replace(",", ", "),
    "double colons": NAMED.replace(",", "::"),
    "blanks and decimal commas": GERMAN.replace(";", " "),
    "tabs and spaces": "1.5\t-2 3\n4\t5.25 6\n7\t8 9e-3\n",
    "count": "3\n" + BODY,
    "comments anywhere": '%---\n% a "note,\n' + NAMED.replace("\n4", "\n# half way\n4") + "#end\n",
    "comment of three words": "# by hand\n" + BODY.replace(",", " "),
    "joined files": "a,b,c\n1.5,-2,3\n\ufeffa,b,c\n4,5.25,6\na,b,c\n7,8,9e-3\n",
    "notes above": "Rows,3,\nBy,Ann,\n,,\n" + BODY,
    "trailing separators": NAMED.replace("\n", ",\n"),
    "saved again by pandas": ",Unnamed: 0.1,Unnamed: 0,a,b,c\n"
    + "".join(f"{n},{n},{n},{row}\n" for n, row in enumerate(BODY.split())),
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
        ("# size\n1,5\n2,25\n", "set decimal", ["--decimal", ","], [1.5, 2.25]),
        ("# by hand\n1,5\n2,6\n", "or separator", ["--separator", ","], [[1, 5], [2, 6]]),
        ("1,5\n2,25\n3,0\n" * 3, "set decimal", ["--decimal", ","], [1.5, 2.25, 3] * 3),
        ("0,31\n0,7\n0,12\n" * 3, "set decimal", ["--decimal", ","], [0.31, 0.7, 0.12] * 3),
        ("# size\n\n1.5\n2.5\n", "line 2 is empty", ["--fill", "0"], [0, 1.5, 2.5]),
        ("# size\nabout 2\n1.5\n2.5\n", "set header", ["--header", "true"], [1.5, 2.5]),
        ("1,5\n2,05\n", "set decimal", ["--decimal", ","], [1.5, 2.05]),
        ("1,5\n2,25e-3\n", "set decimal", ["--decimal", ","], [1.5, 2.25e-3]),
        ("1.234,5\n2,05\n", "set decimal", ["--decimal", ","], [1234.5, 2.05]),
        ("2019,2020\n1.5,2.5\n3,4.5\n", "set header", ["--header", "true"], [[1.5, 2.5], [3, 4.5]]),
        ("400,410\n1.5,2.5\n", "set header", ["--header", "false"], [[400, 410], [1.5, 2.5]]),
        ("0\n0.5\n", "set header", ["--header", "false"], [0, 0.5]),
        ("a,0\nb,0.5\n", "set header", ["--header", "false"], [0, 0.5]),
        ("Sizes\nx\n1\n2\n", "set skip_lines", ["--skip-lines", "1"], [1, 2]),
        ("x\n4\t5\n9\t1\n", "id_column", ["--skip-lines", "1", "--id-column", "0"], [5, 1]),
        ("Sizes,\n1,2\n3,4\n", "set skip_lines", ["--skip-lines", "1"], [[1, 2], [3, 4]]),
        ("# note\n,\n5,2.5\n", "skip_empty_rows", ["--skip-empty-rows"], [[5, 2.5]]),
        ("1,2\n,\n3,4\n", "skip_empty_rows", ["--skip-empty-rows"], [[1, 2], [3, 4]]),
        ('id,a,b\n"x,\ny",1,2\nz,3,4\n', '"a", "b"', ["--columns", "b,a"], [[2, 1], [4, 3]]),
        ("a,b\n1,2\n,\n", "skip_empty_rows", ["--skip-empty-rows"], [[1, 2]]),
        ("a,b\n1,2\n,\n", "set fill", ["--fill", "0"], [[1, 2], [0, 0]]),
        ("y\n1.5\n\n3.5\n", "line 3 is empty", ["--fill", "nan"], [1.5, np.nan, 3.5]),
        ("y\n1.5\n\n", "line 3 is empty", ["--skip-empty-rows"], [1.5]),
        ("\n1\n2\n", "line 1 is empty", ["--fill", "0"], [0, 1, 2]),
        ("k,v\na,1\nb,2\nTotal,3\n", "set footer to true", ["--footer", "true"], [1, 2]),
        ("k,v\na,1\nb,2\nsum:,7\n", "false if it is a row", ["--footer", "false"], [1, 2, 7]),
        ("1,2\n3,4\nMean,3.5\n", "set footer", ["--footer", "true"], [[1, 2], [3, 4]]),
        ("1,2\n3,4\n5,6\nSource: us\n", "footer", ["--footer", "true"], [[1, 2], [3, 4], [5, 6]]),
        ('k,v\n"a,1\nb,2\nc",3\nd,4\n', "quotes to false", ["--quotes", "false"], [1, 2, 3, 4]),
        ('k\tv\na\t1\n"\t2\nb\t3\n', "quotes to false", ["--quotes", "false"], [1, 2, 3]),
        ("x,y\nerr\n1,2\n3,4\n", "skip_lines to 2", ["--skip-lines", "2"], [[1, 2], [3, 4]]),
        ("x,y\nkg,m\n1,2\n3,4\n", "skip_lines to 1", ["--skip-lines", "1"], [[1, 2], [3, 4]]),
        ("A,B,C\n1,2\n3,4\n", "skip_lines to 1", ["--skip-lines", "1"], [[1, 2], [3, 4]]),
        ("a,\nb,1\nc,2\n", "0 for a row", ["--skip-lines", "0", "--fill", "9"], [9, 1, 2]),
        ("# 7\nthe 8\nof 9\n", "comment or a row", ["--skip-lines", "0"], [7, 8, 9]),
        ("9\n1 2\n3 4\n", "counts 9 rows", ["--skip-lines", "1"], [[1, 2], [3, 4]]),
        (
            "2 3\n1 2 3 4 5\n6 7 8 9 0\n",
            "skip_lines to 1",
            ["--skip-lines", "1"],
            [[1, 2, 3, 4, 5], [6, 7, 8, 9, 0]],
        ),
        ("20 9\n" + "5 6\n" * 9, "could count", ["--skip-lines", "1"], [[5, 6]] * 9),
        ("a 1,5\nb 2,5\n", "one number or two", ["--decimal", ","], [1.5, 2.5]),
        ("a 1,5\nb 2,6\n", "one number or two", ["--separator", ","], [5, 6]),
        (f"t,v\n{2**60 + 1},0.5\n", "give a key", ["--key", "t"], [2**60 + 1]),
        ("id,rate\n1,5%\n2,7%\n", 'from "id"', ["--key", "id"], [1, 2]),
        ('id,emb\n1,"[0.5 1]"\n', "list in a cell", ["--key", "id"], [1]),
        ("id,price\n1,$3.50\n2,$4\n", 'from "id"', ["--key", "id"], [1, 2]),
        ("n,hex\n1,0a\n2,41\n3,fe\n", 'row, from "n"\n', ["--key", "n"], [1, 2, 3]),
        (
            "%%MatrixMarket matrix coordinate pattern general\n2 2 1\n1 2\n",
            "skip_lines to 2",
            ["--skip-lines", "2"],
            [[1, 2]],
        ),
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


@pytest.mark.parametrize("cell", ["#N/A", "#NV", "#N/D", "#Н/Д", "#¡DIV/0!", "#ÜBERLAUF!"])
def test_a_failed_formula_in_any_language_is_no_comment(hg, cell):
    save(f"{cell}\n1\n{cell}\n2\n")
    hg.refuses("missing value", "a.csv")
    hg.check(np.array([0, 1, 0, 2]), "a.csv", "--fill", "0")


@pytest.mark.parametrize(
    "content, line",
    [
        ("1.5\n########\n2.5\n", 2),
        ("########\n1.5\n2.5\n", 1),
        ("size\n1.5\n2.5\n###\n", 4),
        ("# size\n########\n1.5\n2.5\n", 2),
        ("1,2\n####,3\n4,5\n", 2),
        ("a,b\n####,####\n4,5\n6,7\n", 2),
    ],
)
def test_a_cell_too_narrow_for_its_number_is_no_comment(hg, content, line):
    save(content)
    hg.refuses(f"line {line}, ", "a.csv")
    hg.refuses("too wide for its column", "a.csv", "--fill", "0")


def test_a_banner_above_one_column_is_a_comment(hg):
    save("######\n# sizes\n######\n1.5\n2.5\n")
    hg.check(np.array([1.5, 2.5]), "a.csv")


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize("header", ["a b c", "a,b,c"])
def test_the_header_that_numpy_writes_names_the_columns(hg, header, delimiter):
    np.savetxt("a.csv", CLEAN, delimiter=delimiter, header=header)
    hg.check(CLEAN, "a.csv")
    hg.check(CLEAN[:, [2, 0]], "a.csv", "--columns", "c,a")


def test_a_name_may_start_like_a_comment(hg):
    save("# of items,price\n1,2.5\n3,4.5\n")
    hg.check(np.array([1, 3]), "a.csv", "--key", "# of items")


@pytest.mark.parametrize(
    "second", [lambda n: n % 2, lambda n: n * 7 % 10, lambda n: n * 50, lambda n: 2000 + n]
)
def test_two_columns_of_integers_need_no_option(hg, second):
    pairs = np.array([[5 + n * 13 % 23, second(n)] for n in range(23)])
    np.savetxt("a.csv", pairs, "%d", ",")
    hg.check(pairs, "a.csv")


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
        ("1, 2\n2, 3\n", [[1, 2], [2, 3]]),
        ("1\n2\n\n", [1, 2]),
        (",x\n0,1\n,\n", [1]),
        ("item 7\t1.5\nitem 8\t2.5\n", [1.5, 2.5]),
        ("name,v\nitem 7,1\nitem 8,2\n", [1, 2]),
        ("day,x\n2024-01-05,1\n2024-01-06,2\n", [1, 2]),
        ("item,x\ntotal,1\nb,2\n", [1, 2]),
        ('note,x\n"Well, yes\nand no",1\nb,2\n', [1, 2]),
        ("0,1,2\n.5,.5,.5\n0,1,2\n1.5,.5,.5\n", [[0.5, 0.5, 0.5], [1.5, 0.5, 0.5]]),
    ],
)
def test_what_is_beyond_doubt_needs_no_option(hg, content, expected):
    save(content)
    hg.check(np.array(expected), "a.csv")
    assert hg.run("gather", "a.csv", "--ids", 0).stderr == ""


@pytest.mark.parametrize(
    "content, cause",
    [
        ('text,emb\na,"[0.5, 1.5]"\nb,"[2.5, 3.5]"\n', '"[0.5, 1.5]" is a list in a cell'),
        ("name,kind\nann,cat\nbo,dog\n", "is not a number"),
        ("1e999\n2\n", "too large"),
        ("0 1 2 3\n1 2\n2 3 4\n3 4 5 6 7\n", "adjacency list"),
        ("<a> <b> <c> .\n<c> <b> <a> .\n", "N-Triples"),
        ("%%MatrixMarket matrix array real general\n1 1\n0.5\n", "dense Matrix Market"),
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


@pytest.mark.parametrize("title", ["", "Prices, 2024\n\n", "Prices,,\n"])
def test_ids_that_are_words_and_numbers_are_no_titles(hg, title):
    save(title + "item,a,b\nsku,,1\n,,\n007,2,3\n9,4,5\n")
    hg.check(np.array([[0, 1], [2, 3], [4, 5]]), "a.csv", "--id-column", "item", "--fill", 0)


def test_a_footer_far_down_is_left_out_and_sets_no_type(hg):
    table = np.arange(5, 300_005).reshape(-1, 3)
    save("".join(f"{a},{b},{c}\n" for a, b, c in table) + "Average,1.5,2.5\n,,\n")
    hg.refuses("line 100001 looks like a total", "a.csv")
    hg.check(table, "a.csv", "--footer", "true")
