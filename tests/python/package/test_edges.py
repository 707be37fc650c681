"""Importing edges between raw ids."""

import gzip
import itertools
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hostgather as hg

PEOPLE = ["ann", "bob", "cé", "dan"]
TRIPLES = [[a, "knows" if a < b else "owes", b] for a, b in itertools.permutations(PEOPLE, 2)]
PAIRS = [[7 * (edge % 4), 7 * (edge % 3) - 7] for edge in range(12)]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return hg.FeatureStore.create("store")


def lines(edges, separator="\t", end="\n", cell="{}"):
    return "".join(separator.join(map(cell.format, edge)) + end for edge in edges)


def write(text, name="edges.txt"):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return name


def raw_edges(store, name="edges", maps=None):
    edges = np.asarray(store[name])
    maps = maps or {2: ["nodes"] * 2, 3: ["nodes", "relations", "nodes"]}[edges.shape[1]]
    columns = [
        hg.IdMap.load(store, own).to_ids(rows) for own, rows in zip(maps, edges.T, strict=True)
    ]
    return [list(edge) for edge in zip(*(column.tolist() for column in columns), strict=True)]


def names_for(edges, *names):
    return [list(names) if len(edges[0]) == 3 else [names[0], names[2]], *edges]


SPELLINGS = {
    "plain": lines,
    "commas": lambda edges: lines(edges, ",", "\r\n"),
    "spaced commas": lambda edges: lines(edges, " , "),
    "semicolons": lambda edges: lines(edges, ";", cell='"{}"'),
    "bars": lambda edges: lines(edges, "|"),
    "blanks": lambda edges: lines(edges, "   ", " \n"),
    "no last newline": lambda edges: lines(edges).rstrip(),
    "gzip": lambda edges: gzip.compress(lines(edges).encode()),
    "marked": lambda edges: lines(edges).encode("utf-8-sig"),
    "utf-16": lambda edges: lines(edges).encode("utf-16"),
    "empty rows": lambda edges: lines(edges, ",", ",\n\n,,,\n"),
    "comments": lambda edges: "# A graph, of 4\n% of\tnodes\n" + lines(edges) + "# the end\n",
    "header": lambda edges: lines(names_for(edges, "Source", "Relation", "Target"), ","),
    "marked header": lambda edges: lines(names_for(edges, "# FromNodeId", "Type", "ToNodeId")),
    "title": lambda edges: "My graph,,\n\n" + lines(names_for(edges, "src", "rel", "dst"), ","),
    "other order": lambda edges: lines(e[::-1] for e in names_for(edges, "head", "rel", "tail")),
    "extra": lambda edges: lines(
        [*edge, "high" if at else "trust"]
        for at, edge in enumerate(names_for(edges, "from", "type", "to"))
    ),
    "double colons": lambda edges: lines(edges, "::"),
    "comma and space": lambda edges: lines(edges, ", "),
    "title like a row": lambda edges: (
        "My graph\n\n" + lines(names_for(edges, "src", "rel", "dst"), " ")
    ),
    "count": lambda edges: "12\n" + lines(edges, " "),
    "ruled comments": lambda edges: "%----\n% a b\n% a b c\n%----\n" + lines(edges, " "),
    "joined": lambda edges: "".join(
        lines(names_for(part, "src", "rel", "dst")) for part in (edges[:9], edges[9:])
    ),
    "pandas": lambda edges: pd.DataFrame(edges).to_csv(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("edges", [TRIPLES, PAIRS])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_as_people_save_it_gives_the_same_edges(store, spelling, edges):
    assert store.import_edges(write(SPELLINGS[spelling](edges))) == ["edges"]
    assert raw_edges(store) == edges


CHAIN = [[f"u{at}", f"u{at + 1}"] for at in range(12)]
BANNER = '%%MatrixMarket matrix coordinate real {}\n%-----\n% a "ring\n'
RATINGS = [[user, 100 + user * 7 % 20, user % 3] for user in range(40)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines([["Kunde", "Bezug", "Ware"], *TRIPLES]), "line 1 may be a header"),
        (lines([["user", "item", "rating"], *RATINGS]), 'columns are "user", "item", "rating"'),
        (
            lines([f"u{a}", f"i{b}", f"r{c}"] for a, b, c in RATINGS),
            "relation may not be the second",
        ),
        (lines([a, b, r] for a, r, b in TRIPLES), "relation may not be the second"),
        (lines(RATINGS), "looks like weights or times"),
        (lines([a, b, 5] for a, _, b in TRIPLES), "looks like weights or times"),
        (lines([*edge, "cites"] for edge in PAIRS), "relation may be its third"),
        (lines([["Von", "Nach"], *CHAIN] * 2), "line 1 may be a header"),
        ("0 1 2 3\n1 2\n2 3 4\n3 4 5 6 7\n", "adjacency list"),
        ("<a>\t<b>\t<c> .\n", "N-Triples"),
        ("a\tb\tc .\nc\tb\ta .\n", "N-Triples"),
        (BANNER.format("general") + "3 3 2\n1 2 0.5\n", "counts 2 rows, but there are 1"),
        (lines([*edge, 0.5] for edge in PAIRS), "looks like weights"),
        (lines([*edge, 1, 2] for edge in PAIRS), "4 columns and no header"),
        (lines(TRIPLES) + "ann\tbob\n", "line 13: ragged: 2 cell"),
        (lines(TRIPLES) + "ann\t\tbob\n", "line 13: an id is empty"),
        (lines(TRIPLES).encode("latin-1"), "line 2: it is not UTF-8"),
        (lines(PAIRS, cell="{:e}"), 'line 1: the ids are mostly numbers, but "0.000000e'),
        (lines(PAIRS) + "7\tn/a\n", 'line 13: the ids are mostly numbers, but "n/a"'),
        ("a\nb\n", "give separator"),
        ("\n# nothing\n", "no edges"),
    ],
)
def test_an_unclear_file_is_refused_by_cause_and_changes_nothing(store, text, message):
    before = sorted(os.listdir("store"))
    with pytest.raises(ValueError, match=message):
        store.import_edges(write(text))
    assert sorted(os.listdir("store")) == before


@pytest.mark.parametrize(
    ("text", "advice", "options", "edges"),
    [
        ("1 2 0.5\n" + lines(PAIRS, " "), "skip_lines to 1", {"skip_lines": 1}, PAIRS),
        ("21 12\n" + lines(PAIRS, " "), "skip_lines to 1", {"skip_lines": 1}, PAIRS),
        ("21 12\n" + lines(PAIRS, " "), "0 for a row", {"skip_lines": 0}, [[21, 12], *PAIRS]),
        ("Author,Ann\n\n" + lines(CHAIN, ","), "skip_lines to 2", {"skip_lines": 2}, CHAIN),
        ("0,1\n5,7\n1,0\n", "set header", {"header": True}, [[5, 7], [1, 0]]),
        ("0,1\n0,1\n0,2\n", "set header", {"header": True}, [[0, 1], [0, 2]]),
        ("0,1\n5,7\n1,0\n", "set header", {"header": False}, [[0, 1], [5, 7], [1, 0]]),
        ("a b c\n" + lines(CHAIN, " "), "skip_lines to 1", {"skip_lines": 1}, CHAIN),
        (lines([["Von", "Nach"], *CHAIN] * 2), "set header", {"header": True}, CHAIN * 2),
        (lines(PAIRS) + "Total\t5\n", "set footer", {"footer": True}, PAIRS),
        ('a\t"b\nc\td"\n', "quotes to false", {"quotes": False}, [["a", '"b'], ["c", 'd"']]),
        ("a:b\nb:c\n", "give separator", {"separator": ":"}, [["a", "b"], ["b", "c"]]),
        ("1 2 3\n3 2 1\n", "give columns", {"columns": [0, 1]}, [[1, 2], [3, 2]]),
        ("1 2 3\n3 2 1\n", "give columns", {"columns": [0, 1, 2]}, [[1, 2, 3], [3, 2, 1]]),
        ("1 2\n2 5.0\n", "set text_ids", {"text_ids": True}, [["1", "2"], ["2", "5.0"]]),
    ],
)
def test_taking_a_message_s_advice_works(store, text, advice, options, edges):
    with pytest.raises(hg.FormatError, match=advice):
        store.import_edges(write(text))
    store.import_edges("edges.txt", **options)
    assert raw_edges(store) == edges


SORTED = [[0, 2], [0, 3], [1, 2], [1, 3], [2, 3], [2, 4], [3, 4], [4, 1], [4, 5]]


@pytest.mark.parametrize(
    "edges",
    [
        [[0, 0], *SORTED],
        [*SORTED, [0, 1]],
        sorted([*SORTED[:4], *(edge[::-1] for edge in SORTED[:4])]),
        [[source + 1, target + 1] for source, target in SORTED],
        [[0, 70], [90, 2], *SORTED],
    ],
)
def test_the_column_numbers_of_pandas_are_told_from_an_edge(store, edges):
    pd.DataFrame(edges).to_csv("edges.txt", index=False)
    with pytest.raises(hg.FormatError, match="set header"):
        store.import_edges("edges.txt")
    store.import_edges("edges.txt", header=True)
    assert raw_edges(store) == edges


STARTING_AT_ZERO = {
    "sorted": [[0, 1], *SORTED],
    "path": [[n, n + 1] for n in range(30)],
    "triangle": [[0, 1], [1, 2], [2, 0]],
    "one edge twice": [[0, 1], [1, 2], [0, 1]],
    "a loop among events": [[0, 1], [0, 0], [2, 1], [0, 2]],
    "one edge thrice": [[0, 1], [0, 1], [1, 2], [0, 1]],
    "multigraph": [[0, 1], [0, 1], *SORTED, [2, 3]],
    "each edge beside its reverse": [[0, 1], [1, 0], [0, 633], [633, 0], [1, 2], [2, 1]],
    "numbered as they come": [[0, 1], [2, 1], *([a, b] for b in (3, 4, 5) for a in range(1, b))],
}


@pytest.mark.parametrize("edges", STARTING_AT_ZERO.values(), ids=STARTING_AT_ZERO)
def test_a_list_may_start_with_the_edge_from_0_to_1(store, edges):
    store.import_edges(write(lines(edges, ",")))
    assert raw_edges(store) == edges


def test_matrix_market_means_what_its_banner_says(store):
    entries = "3 3 3\n2 1 0.5\n3 3 1\n3 2 0.5\n"
    store.import_edges(write(BANNER.format("general") + entries))
    assert raw_edges(store) == [[2, 1], [3, 3], [3, 2]]
    store.import_edges(write(BANNER.format("symmetric") + entries, "both.mtx"), columns=[0, 1])
    assert raw_edges(store, "both") == [[2, 1], [1, 2], [3, 3], [3, 2], [2, 3]]
    with pytest.raises(hg.FormatError, match="give targets"):
        store.import_edges(write(BANNER.format("general") + "3 9 1\n1 1 2\n", "wide.mtx"))
    store.import_edges("wide.mtx", targets="items")
    assert raw_edges(store, "wide", ["nodes", "items"]) == [[1, 1]]


def test_options_settle_what_is_unclear(store):
    path = write(lines([["Kunde", "Bezug", "Ware"], *TRIPLES]))
    store.import_edges({"named": path}, header=True, columns=["Ware", 0])
    assert raw_edges(store, "named") == [[tail, head] for head, _, tail in TRIPLES]
    store.import_edges(path, header=False)
    assert raw_edges(store)[1:] == TRIPLES
    store.import_edges(
        write(lines(RATINGS)), columns=[0, 1], nodes="users", targets="items", replace=True
    )
    assert raw_edges(store, maps=["users", "items"]) == [edge[:2] for edge in RATINGS]
    assert [len(hg.IdMap.load(store, name)) for name in ("users", "items")] == [40, 20]


@pytest.mark.parametrize(
    ("last", "options", "kind"),
    [
        ([5, 2**64 - 1], {}, int),
        ([5, -(2**63)], {}, int),
        ([5, 6], {"text_ids": True}, str),
        (["007", "7"], {}, str),
        (["#tag", "7.0"], {"text_ids": True}, str),
        ([-1, 2**63], {}, str),
        ([5, 2**64], {}, str),
    ],
)
def test_ids_are_integers_only_where_nothing_is_lost(store, last, options, kind):
    files = [write(lines([[7, 5], [0, 7]]), "a.txt"), write(lines([[0, 5], last]), "b.txt")]
    store.import_edges(files, **options)
    expected = [[kind(id) for id in edge] for edge in [[7, 5], [0, 7], [0, 5], last]]
    assert raw_edges(store, "a") + raw_edges(store, "b") == expected


def test_later_edges_keep_the_numbers_of_earlier_ones(store):
    store.import_edges(write(lines(TRIPLES), "old.tsv"))
    other = hg.FeatureStore.open("store")
    store.import_edges(write("eve\towes\tbob\n", "new.tsv"))
    assert (raw_edges(store, "old"), np.asarray(store["new"]).tolist()) == (TRIPLES, [[4, 1, 1]])
    with pytest.raises(ValueError, match="another writer"):
        other.import_edges(write("fay\towes\tbob\n", "late.tsv"))
    with pytest.raises(ValueError, match="names an id map"):
        store.import_edges(write(lines(TRIPLES), "nodes.tsv"))


def test_edges_can_name_the_rows_of_a_table(store):
    store["x"] = hg.UnifiedTensor(np.eye(3)).with_id_map(hg.IdMap([30, 10, 20]))
    store.import_edges(write("10 20\n20 30\n"), nodes="x")
    assert (np.asarray(store["edges"]).tolist(), hg.IdMap.names(store)) == ([[1, 2], [2, 0]], [])
    with pytest.raises(hg.FormatError, match='line 2: the table "x" has no row with the id "40"'):
        store.import_edges(write("10 20\n20 40\n"), nodes="x")
    with pytest.raises(hg.FormatError, match='line 2: the ids of "x" are integers, and "010"'):
        store.import_edges(write("10 20\n010 20\n"), nodes="x")


def test_fb15k_237(store):
    if "HOSTGATHER_TEST_DATA" not in os.environ:
        pytest.skip("HOSTGATHER_TEST_DATA is not set")
    folder = Path(os.environ["HOSTGATHER_TEST_DATA"]) / "fb15k-237"
    assert store.import_edges(folder) == ["train", "valid", "test"]
    assert [len(hg.IdMap.load(store, name)) for name in ("nodes", "relations")] == [14541, 237]
    for name in ("train", "test"):
        text = gzip.decompress((folder / f"{name}.txt.gz").read_bytes()).decode()
        assert raw_edges(store, name) == [line.split("\t") for line in text.splitlines()]
