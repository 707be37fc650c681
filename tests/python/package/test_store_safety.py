"""A store refuses what would lose data or give a wrong result, and never hides damage."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from decimal import Decimal
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import hostgather as hg

# Too large to be checked when it is opened.
X = np.arange(400_000, dtype=np.float32).reshape(-1, 4)
SMALL = X[:3]


@pytest.fixture
def store(tmp_path):
    return hg.FeatureStore.create(tmp_path / "store")


def reopened(store, **options):
    return hg.FeatureStore.open(store.path, **options)


def file_of(store, name, *keys):
    found = json.loads(Path(store.path, "hostgather.json").read_text())["entries"][name]
    for key in keys[:-1]:
        found = found[key]
    return Path(store.path, found["arrays"][keys[-1]]["file"])


def damage(path, at=4096 + 80):
    path.chmod(0o644)
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1]))


def parquet(path, **columns):
    pq.write_table(pa.table(columns), path)
    return path


READS = {
    "save": lambda store, table: store.update(copy=table),
    "append": lambda store, table: store.append("sound", table),
    "import": lambda store, table: store.import_("copy", store.path, key="x"),
    "checkpoint": lambda store, table: store._saved("x"),
    "quantize": lambda store, table: table.quantize(),
    "pickle": lambda store, table: pickle.dumps(table),
    "copy": lambda store, table: hg.UnifiedTensor(table, copy=True),
    "slice": lambda store, table: table[:],
    "column": lambda store, table: table[..., 1],
    "mask": lambda store, table: table[np.ones(len(table), bool)],
    "gather": lambda store, table: table[np.arange(len(table))],
    "arrow": lambda store, table: table.gather_arrow(np.arange(len(table))),
    "pool": lambda store, table: table.gather_pooled(np.arange(len(table)), np.array([0])),
    "slices": lambda store, table: [table[at : at + 9000] for at in range(0, len(table), 9000)],
    "epoch": lambda store, table: list(hg.Loader({"x": table}, range(len(table)), batch_size=9000)),
    "share": lambda store, table: reopened(store, residency="shared")["x"],
    "load": lambda store, table: reopened(store, residency="load")["x"],
}
VIEWS = {
    "array": lambda store, table: np.asarray(table),
    "dlpack": lambda store, table: np.from_dlpack(table),
    "open for a device": lambda store, table: reopened(store, device="cuda")["x"],
}


@pytest.mark.parametrize(
    ("residency", "read"),
    [*(("auto", read) for read in READS | VIEWS), *(("disk", read) for read in READS)],
)
@pytest.mark.parametrize("role", ["rows", "rows-1"])
def test_reading_every_row_finds_damage(store, read, residency, role):
    store.update(x=X, sound=SMALL)
    if role != "rows":
        store.append("x", X)
    damage(file_of(store, "x", role))
    store = reopened(store, residency=residency)
    table = store["x"]
    assert_array_equal(table[[0]], X[:1])
    with pytest.raises((hg.FormatError, BufferError), match="checksum"):
        (READS | VIEWS)[read](store, table)
    assert list(reopened(store)) == ["x", "sound"]


@pytest.mark.parametrize("residency", ["map", "disk"])
def test_a_table_takes_its_checksum_to_another_process(store, residency):
    store.update(x=X, sound=X)
    damage(file_of(store, "x", "rows"))
    tables = dict(reopened(store, residency=residency))
    sent = pickle.loads(ForkingPickler.dumps(tables))
    assert_array_equal(sent["sound"][:], X)
    with pytest.raises(hg.FormatError, match="checksum"):
        store["copy"] = sent["x"]


def test_pinning_a_file_finds_damage(store):
    store["x"] = X
    damage(file_of(store, "x", "rows"))
    program = f"import hostgather as hg; hg.open({store.path!r}).to('cuda')"
    can_pin_files = os.environ | {"CUDA_SIM": "profile=pcie-readonly"}
    ended = subprocess.run(
        [sys.executable, "-c", program], env=can_pin_files, capture_output=True, check=False
    )
    assert b"checksum" in ended.stderr.splitlines()[-1] and ended.returncode == 1


def damaged_table_of(nbytes, store, **options):
    """Rows of 16 bytes in a sparse file, which fails its checksum."""
    store["x"] = X
    path, manifest = file_of(store, "x", "rows"), Path(store.path, "hostgather.json")
    header = path.read_bytes()[:4095].replace(b"100000", b"%d" % (nbytes // 16))
    path.unlink()
    path.write_bytes(header[:4095] + b"\n")
    os.truncate(path, 4096 + nbytes)
    fields = json.loads(manifest.read_text().replace("[100000,", f"[{nbytes // 16},"))
    manifest.write_text(json.dumps(fields | {"crc32": ""}))
    return reopened(store, **options)["x"]


def test_small_reads_check_a_large_table_a_part_at_a_time(store):
    table = damaged_table_of(160 << 20, store)
    table[1:]
    for _ in range(2):
        table.gather([0])
    with pytest.raises(hg.FormatError, match="checksum"):
        table.gather([0])


def test_a_view_does_not_read_a_table_that_is_larger_than_memory(store):
    table = damaged_table_of(2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), store)
    assert table[:].shape == np.asarray(table).shape == table.shape
    assert not table.gather([0]).any()


def test_a_table_that_was_found_damaged_gives_no_more_rows(store):
    store["x"] = X
    damage(file_of(store, "x", "rows"))
    table = reopened(store)["x"]
    for read in (np.asarray, lambda table: table[[0]], lambda table: table[0]):
        with pytest.raises(hg.FormatError, match="checksum"):
            read(table)


@pytest.mark.parametrize("count", [20, 100_000])
def test_a_damaged_id_map_or_graph_is_not_written_again(store, count):
    store["x"] = hg.UnifiedTensor(X[:count]).with_id_map(hg.IdMap(range(count)))
    hg.Graph.from_edges(np.zeros(count, int), np.ones(count, int), 2).save(store, "graph")
    damage(file_of(store, "x", "id_map", "ids"))
    damage(file_of(store, "graph", "edges"))
    for use in (
        lambda store: store.append("x", X[:1], ids=[-1]),
        lambda store: store.update(y=store["x"]),
        lambda store: hg.IdMap.load(store, "x").save(store, "map"),
        lambda store: hg.Graph.load(store, "graph"),
    ):
        with pytest.raises(hg.FormatError, match="checksum"):
            use(reopened(store))


def test_a_damaged_npz_member_is_refused(tmp_path):
    np.savez(path := tmp_path / "x.npz", x=X)
    damage(path)
    for paths in (path, [path, shutil.copy(path, tmp_path / "y.npz")]):
        with pytest.raises(hg.FormatError, match="checksum"):
            hg.open(paths)


def test_no_flipped_bit_of_the_manifest_changes_what_is_read(store):
    store["x"] = hg.UnifiedTensor(SMALL).with_id_map(hg.IdMap([7, 8, 9]))
    path = Path(store.path, "hostgather.json")
    text = path.read_bytes()
    for at in range(len(text)):
        path.write_bytes(text[:at] + bytes([text[at] ^ 1]) + text[at + 1 :])
        try:
            table = reopened(store)["x"]
        except hg.FormatError:
            continue
        assert at > text.rindex(b'"crc32"')
        assert_array_equal(table.lookup([9, 7]), SMALL[[2, 0]])


def test_a_manifest_without_a_checksum_opens_and_its_seed_is_checked(store):
    hg.IdMap(range(100)).save(store, "map")
    path = Path(store.path, "hostgather.json")
    manifest = json.loads(path.read_text())
    # Release 0.1 leaves the checksum stale, and moves it before the entries.
    manifest["entries"] = manifest.pop("entries")
    path.write_text(json.dumps(manifest, indent=2) + "\n")
    reopened(store).verify()
    manifest["entries"]["map"]["attributes"]["seed"] = "1"
    path.write_text(json.dumps(manifest))
    with pytest.raises(hg.FormatError, match="seed"):
        reopened(store).verify()


def test_an_entry_replaces_only_one_of_its_own_kind(store, tmp_path):
    np.save(tmp_path / "x.npy", SMALL)
    savers = {
        "table": lambda name: store.update({name: SMALL}),
        "id-map": lambda name: hg.IdMap([1]).save(store, name),
        "graph": lambda name: hg.Graph.from_edges([0], [1], 2).save(store, name),
    }
    for kind, save in savers.items():
        save(kind)
    store.append("table", SMALL)
    for name in savers:
        for kind, save in savers.items():
            if kind == name:
                save(name)
                continue
            with pytest.raises(ValueError, match=f'"{name}".*delete it first'):
                save(name)
    with pytest.raises(ValueError, match="delete it first"):
        store.import_("graph", tmp_path / "x.npy")
    del store["graph"]
    store["graph"] = SMALL


def test_an_import_replaces_only_a_table_that_it_is_told_to(store, tmp_path):
    np.savez(path := tmp_path / "more.npz", x=-SMALL, y=SMALL)
    (edges := tmp_path / "x.txt").write_text("a b\nb c\n")
    store["x"] = SMALL
    for refused in (
        lambda: store.import_all(path),
        lambda: store.import_all(path, keys=["x"]),
        lambda: store.import_edges(edges),
    ):
        with pytest.raises(ValueError, match='already has "x".*replace'):
            refused()
    assert list(store) == ["x"] and (store["x"][:] == SMALL).all()
    assert store.import_all(path, replace=True) == ["x", "y"]
    store.import_all(path, keys=["x"], name="y")
    assert_array_equal(store["y"], -SMALL)
    store.import_edges(edges, replace=True)
    store.import_edges({"y": edges})
    assert store["x"].shape == store["y"].shape == (2, 2)


@pytest.mark.parametrize("storage", ["float16", "int8-rowwise"])
def test_an_import_rounds_no_integer_id_or_label(store, tmp_path, storage):
    exact = {"edge": np.array([[4253, 2555]]), "node-label": np.array([[4253.0, np.nan]])}
    np.savez(path := tmp_path / "set.npz", **exact, edge_feat=np.array([[4253.0, 0.1]]))
    store.import_all(path, convert_to=storage)
    assert float(store["edge_feat"][[0]][0, 1]) != 0.1
    for key, rows in exact.items():
        assert_array_equal(store[key], rows, strict=True)
        with pytest.raises(hg.FormatError, match="round"):
            store.import_("picked", path, key=key, convert_to=storage)
    mixed = parquet(tmp_path / "mixed.parquet", a=[4253.0], user_id=[4255.0])
    with pytest.raises(hg.FormatError, match="4255|ids"):
        store.import_("picked", mixed, columns=["a", "user_id"], convert_to=storage)
    store.import_("picked", path, key="edge", convert_to="float32")


def test_appended_rows_have_the_tables_unit_and_columns(store, tmp_path):
    ms, us = (
        parquet(tmp_path / f"{unit}.parquet", t=pa.array([5], pa.timestamp(unit)), a=[1.0], b=[2.0])
        for unit in ("ms", "us")
    )
    store["t"] = hg.open(ms, key="t")
    store.import_("ab", ms, columns=["a", "b"])
    store = reopened(store)
    store["copy"] = store["ab"]
    with pytest.raises(ValueError, match="in ms, not us"):
        store.append("t", hg.open(us, key="t"))
    with pytest.raises(ValueError, match="in ms, not us"):
        store.append("t", pickle.loads(pickle.dumps(hg.open(us, key="t"))))
    with pytest.raises(ValueError, match='"a", "b", not "b", "a"'):
        store.append("copy", hg.open(us, columns=["b", "a"]))
    frame = pd.DataFrame({"a": [1], "b": [2.0]}, index=[7])
    with pytest.raises(ValueError, match='"a", "b", not "b", "a"'):
        store.append("copy", frame[["b", "a"]])
    store.append("copy", frame)
    assert store["copy"][:].tolist() == [[1, 2], [1, 2]]
    store.append("t", hg.open(ms, key="t"))
    store.append("ab", hg.open(us, columns=["a", "b"]))
    store.append("ab", [[3, 4]])
    assert store["ab"][:].tolist() == [[1, 2], [1, 2], [3, 4]]


NAMED = {
    "frame": lambda frame: frame,
    "arrow": lambda frame: pa.table(frame),
    "wrapped": lambda frame: hg.UnifiedTensor(frame),
    "copied": lambda frame: hg.UnifiedTensor(frame, copy=True),
    "pickled": lambda frame: pickle.loads(pickle.dumps(hg.UnifiedTensor(frame))),
    "sent": lambda frame: pickle.loads(ForkingPickler.dumps(hg.UnifiedTensor(frame, copy=True))),
    "wrapped twice": lambda frame: hg.UnifiedTensor(hg.UnifiedTensor(frame)),
    "copied twice": lambda frame: hg.UnifiedTensor(hg.UnifiedTensor(frame), copy=True),
}


@pytest.mark.parametrize("names", [["a", "b"], [0, 1]])
@pytest.mark.parametrize("form", NAMED.values(), ids=NAMED)
def test_a_saved_frame_keeps_the_names_of_its_columns(store, form, names):
    frame, turned = (pd.DataFrame([[1.0, 2.0]], columns=own) for own in (names, names[::-1]))
    store.update(named=form(frame), bare=frame.to_numpy())
    store.append("bare", form(frame))
    for name in store:
        with pytest.raises(ValueError, match="in that order"):
            reopened(store).append(name, form(turned))
        store.append(name, frame)
        assert store[name][-2:].tolist() == [[1, 2], [1, 2]]


@pytest.mark.parametrize("form", [NAMED[form] for form in ("frame", "arrow", "copied")])
def test_a_frame_is_written_only_to_the_columns_that_it_names(form):
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": [10.0, 20.0]})
    table, turned = hg.UnifiedTensor(frame * 0, copy=True), form(frame[["b", "a"]])
    for key in ([0, 1], slice(None), ..., ([0, 1], ...), (..., slice(2)), (slice(2), [0, 1])):
        with pytest.raises(ValueError, match='"a", "b", not "b", "a"'):
            table[key] = turned
    with pytest.raises(ValueError, match="in that order"):
        table.index_add_([0, 1], turned)
    with pytest.raises(ValueError, match="in that order"):
        table[0] = frame.iloc[0][["b", "a"]]
    assert not table[:].any()
    table[:, [1, 0]] = turned
    table.index_add_([0, 1], form(frame))
    table[0] = frame.iloc[0]
    table[:, 0] = frame["b"]
    assert table[:].tolist() == [[10, 10], [20, 40]]


def test_a_frame_of_numbers_and_booleans_is_saved_whole(store):
    frame = pd.DataFrame({"price": [0.5, 2], "colour": ["red", "blue"]}, index=[7, 3])
    store["x"] = pd.get_dummies(frame)
    store.append("x", pd.get_dummies(frame)[:1])
    assert store["x"][:].tolist() == [[0.5, 0, 1], [2, 1, 0], [0.5, 0, 1]]
    with pytest.raises(hg.FormatError, match="colour"):
        store["x"] = frame
    with pytest.raises(TypeError):
        store["x"] = frame.assign(colour=pd.Timestamp(0))


def test_a_frame_whose_integers_would_be_rounded_is_refused(store):
    store["x"] = pd.DataFrame({"id": [2**60], "price": [0.5]})
    with pytest.raises(ValueError, match="'id' has .* would round"):
        store["x"] = pd.DataFrame({"id": [2**60 + 1], "price": [0.5]})


def test_an_import_skips_numbers_or_shards_only_when_told_to(store, tmp_path):
    (text := tmp_path / "rates.csv").write_text("n,rate\n1,5%\n2,7%\n")
    decimals = parquet(tmp_path / "rates.parquet", n=[1], v=[[1.0]], w=[[2.0]], rate=[Decimal(5)])
    for path in (text, decimals):
        with pytest.raises(hg.FormatError, match='"rate".*skip_unreadable'):
            store.import_all(path, replace=True)
        with pytest.warns(RuntimeWarning, match="left out"):
            assert "n" in store.import_all(path, replace=True, skip_unreadable=True)
    shards = [parquet(tmp_path / f"s-0000{n}-of-00003.parquet", a=[n]) for n in (0, 2)]
    with pytest.raises(hg.FormatError, match="missing.*partial"):
        store.import_("a", shards)
    store.import_all(shards, name="a", partial=True)
    assert store["a"][:].tolist() == [0, 2]


def test_appends_of_falling_size_leave_few_files(store):
    store["x"] = SMALL
    for count in range(70, 0, -1):
        store.append("x", X[:count])
    assert len(os.listdir(store.path)) < 14
    assert_array_equal(store["x"], np.concatenate([SMALL, *(X[:n] for n in range(70, 0, -1))]))


@pytest.mark.parametrize("ids", [["a", "b", "c"], [5, 6, 7]])
def test_tables_are_paired_only_if_their_raw_ids_agree(store, ids):
    orders = {"x": ids, "shorter": ids[:2], "turned": ids[::-1]}
    for name, order in orders.items():
        store[name] = hg.UnifiedTensor(SMALL[: len(order)]).with_id_map(hg.IdMap(order))
    store["plain"] = SMALL
    assert len(store.gather([0], ["x", "shorter", "plain"])) == 3
    for names in (["x", "turned"], ["turned", "plain", "shorter"]):
        with pytest.raises(ValueError, match="different raw ids"):
            store.gather([0], names)
    with pytest.raises(ValueError, match="different raw ids"):
        next(iter(hg.Loader(store, [0, 1], batch_size=2)))


def test_rewritten_files_keep_their_permissions(store):
    store.update(private=SMALL, public=SMALL)
    manifest = Path(store.path, "hostgather.json")
    file_of(store, "private", "rows").chmod(0o400)
    file_of(store, "public", "rows").chmod(0o444)
    manifest.chmod(0o640)
    store.update(private=SMALL, public=SMALL, new=SMALL)
    store.append("private", SMALL)
    modes = [file_of(store, name, "rows").stat().st_mode & 0o777 for name in store]
    assert modes[:2] == [0o400, 0o444] and modes[2] & ~0o440 == 0
    assert file_of(store, "private", "rows-1").stat().st_mode & 0o777 == 0o400
    assert manifest.stat().st_mode & 0o777 == 0o640


def test_a_table_that_is_dropped_with_unsaved_writes_says_so(store, tmp_path, recwarn):
    store["x"] = SMALL
    for is_saved in (True, False):
        table = reopened(store, residency="load")["x"]
        table[[0]] = 1
        if is_saved:
            hg.FeatureStore.create(tmp_path / "other")["y"] = table
        del table
        assert ["never saved" in str(each.message) for each in recwarn] == [True] * (not is_saved)


def test_unsaved_writes_are_still_warned_of_as_the_program_ends(store):
    store["x"] = SMALL
    opening = f"hg.FeatureStore.open({store.path!r}, residency='load')"
    program = f"import hostgather as hg; x = {opening}['x']; x[[0]] = 1"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert b"never saved" in ended.stderr


def test_a_checkpoints_calls_are_atomic_and_never_give_the_live_table(store):
    store.update(x=SMALL, old=SMALL)
    store = reopened(store, residency="load")
    store["x"][[0]] = -1
    assert_array_equal(store._saved("x"), SMALL)
    store._replace({"x": store["x"]}, ["old", "x", "absent"])
    assert list(reopened(store)) == ["x"] and store._saved("x")[0, 0] == -1
