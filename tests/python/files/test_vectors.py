"""Word vectors, the binary files of nearest-neighbour benchmarks, and what is refused by name."""

import gzip
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

WORDS = [
    "the",
    '"',
    "#",
    "007",
    '"a',
    ". . .",
    "\ufeff",
    "\u00a0",
    "NA",
    ",",
    "\U0001f600",
    *"abcdefgh",
]
ROWS = np.arange(len(WORDS) * 3, dtype=np.float32).reshape(-1, 3) / 4


def lines(words, end="\n"):
    return "".join(
        f"{word} {' '.join(map(str, row))}{end}" for word, row in zip(words, ROWS, strict=False)
    )


def look_up(hg, path, ids, *options):
    Path("ids.txt").write_text("".join(f"{raw}\n" for raw in ids))
    return hg.json("gather", path, "--raw-ids", "ids.txt", *options)["rows"]


@pytest.mark.parametrize("counts", ["", f"{len(WORDS)} 3\n"])
@pytest.mark.parametrize("end", ["\n", " \n", "\r\n"])
def test_words_are_raw_ids(hg, counts, end):
    text = counts + lines(WORDS, end)
    for content in [text.encode(), gzip.compress(text.encode()), text.encode("utf-16")]:
        Path("a.vec").write_bytes(content)
        hg.check(ROWS, "a.vec")
        assert look_up(hg, "a.vec", ["007", "\U0001f600", "the"]) == ROWS[[3, 10, 0]].tolist()
    hg.check(ROWS[:, 1:].astype(float), "a.vec", "--columns", "2,3")


def test_numbers_are_ids_only_under_counts_or_by_id_column(hg):
    Path("a.emb").write_text("3 3\n" + lines([70, 5, 9]))
    hg.check(ROWS[:3], "a.emb")
    assert look_up(hg, "a.emb", [5]) == [ROWS[1].tolist()]
    Path("a.emb").write_text(lines([70, 5, 9]))
    hg.check(np.c_[[70, 5, 9], ROWS[:3]], "a.emb")
    assert look_up(hg, "a.emb", [5], "--id-column", 0) == [ROWS[1].tolist()]


@pytest.mark.parametrize(
    "content, cause",
    [
        ("5 3\n" + lines("abc"), "counts 5 rows, but there are 3"),
        (lines("abc") + "d 1 2 3 4\n", "line 4: ragged"),
        (lines("abc") + "d 1 2\n", "line 4: ragged"),
        (lines("aba"), '"a" is repeated, in rows 0 and 2; give columns'),
    ],
)
def test_damaged_word_vectors(hg, content, cause):
    Path("a.txt").write_text(content)
    hg.refuses(cause, "a.txt")


ODD = [b"the", b" ", b"route 66", b"caf\xe9", b"the", b"\x01", b"7", b"last"]
ODD_IDS = ["the", " ", "route 66", "caf\\xe9", "the (row 4)", "\x01", "7", "last"]


def numbers(row):
    return " ".join(map(str, row)).encode()


@pytest.mark.parametrize("gap", [b" ", b"\t"])
def test_counts_fix_the_width_whatever_a_word_holds(hg, gap):
    body = b"".join(word + gap + numbers(row) + b"\n" for word, row in zip(ODD, ROWS, strict=False))
    Path("a.vec").write_bytes(b"8 3\n" + body)
    hg.check(ROWS[:8], "a.vec")
    assert look_up(hg, "a.vec", ODD_IDS) == ROWS[:8].tolist()
    Path("a.vec").write_bytes(b"900 3\n" + body)
    hg.refuses("set skip_lines to 1", "a.vec")
    assert look_up(hg, "a.vec", ODD_IDS, "--skip-lines", 1) == ROWS[:8].tolist()


def test_a_tab_ends_a_word(hg):
    words = [b"the", b"Apollo 11", b"of"]
    Path("a.txt").write_bytes(
        b"".join(w + b"\t" + numbers(ROWS[at]) + b"\n" for at, w in enumerate(words))
    )
    hg.check(ROWS[:3], "a.txt")
    assert look_up(hg, "a.txt", ["Apollo 11"]) == [ROWS[1].tolist()]


def test_float32_rounds_no_integer(hg):
    Path("a.txt").write_text("ann 1700000001 3\nbo 1700000002 4\n")
    hg.refuses("set dtype to float64", "a.txt")
    hg.check(np.float64([[1700000001, 3], [1700000002, 4]]), "a.txt", "--dtype", "float64")


@pytest.mark.parametrize("end", [b"", b"\n"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_binary_word2vec(hg, end, pack):
    words = [b"the", b"caf\xe9", b"of", b"the", b"a"]
    body = b"".join(word + b" " + ROWS[at].tobytes() + end for at, word in enumerate(words))
    Path("a.bin").write_bytes(pack(b"5 3\n" + body))
    hg.check(ROWS[:5], "a.bin")
    assert look_up(hg, "a.bin", ["a", "the", "caf\\xe9"]) == ROWS[[4, 0, 1]].tolist()
    for counts in [b"4 3\n", b"6 3\n", b"5000000000 3\n"]:
        Path("a.bin").write_bytes(pack(counts + body))
        hg.refuses("truncated or damaged", "a.bin")


def test_true_neighbours_are_their_ids(hg):
    ids = np.arange(6, dtype="i4").reshape(2, 3)
    Path("a.ibin").write_bytes(np.uint32(ids.shape).tobytes() + ids.tobytes() + ROWS[:2].tobytes())
    hg.check(ids, "a.ibin", "--residency", "map")


def test_a_sparse_matrix_is_refused_by_name(hg):
    np.savez("a.npz", format=b"csr", shape=[1, 2], data=[1.5], indices=[1], indptr=[0, 1])
    hg.refuses("sparse matrix", "a.npz", "--key", "data")


@pytest.mark.parametrize("kind, dtype", [("f", "f4"), ("i", "i4"), ("b", "u1")])
def test_vecs(hg, kind, dtype):
    rows, path = (np.arange(9000 * 128) % 251).astype(dtype).reshape(-1, 128), f"a.{kind}vecs"
    saved = np.c_[np.full((9000, 1), 128, "<i4").view("u1"), rows.view("u1")]
    saved.tofile(path)
    hg.check(rows, path)
    saved[8500, 0] = 127
    saved.tofile(path)
    hg.refuses("row 8500 does not have 128 values", path)
    os.truncate(path, saved.size - 4)
    hg.refuses("truncated", path)
    Path(path).write_bytes(bytes(64))
    hg.refuses("its rows have no values", path)


def test_fbin(hg, x):
    Path("a.fbin").write_bytes(np.uint32(x.shape).tobytes() + x.tobytes())
    hg.check(x, "a.fbin", "--residency", "map")
    hg.check(x, "a.fbin", "--dtype", "f32", "--shape", "-1,6")
    x.tofile("a.fbin")
    hg.check(x, "a.fbin", "--dtype", "f32", "--shape", "-1,6")


@pytest.mark.parametrize(
    "head, name",
    [
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (b"MATLAB 7.3".ljust(512, b"\0") + b"\x89HDF\r\n\x1a\n", "HDF5"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "torch.save"),
        (pickle.dumps(list(range(9)), 4), "pickle"),
    ],
)
def test_other_formats_are_not_raw_unless_there_is_an_offset(hg, x, head, name):
    Path("a.any").write_bytes(head.ljust(1200, b"\0") + x.tobytes())
    raw = ["--dtype", "f32", "--shape", "-1,6"]
    hg.refuses(name, "a.any")
    hg.refuses(name, "a.any", *raw)
    hg.check(x, "a.any", *raw, "--offset", 1200)
