"""The package with real frameworks on a real GPU. It needs no pytest, which such a host may lack."""

import importlib
import sys
import tempfile
import unittest

import isolation
import numpy as np
from modules import Collections, Modules, TablesThatGrow  # noqa: F401 (they run with these cases)
from numpy.testing import assert_array_equal

import hostgather as hg

X = np.random.default_rng(0).random((65536, 128), np.float32)
IDS = np.random.default_rng(1).integers(len(X), size=8192, dtype=np.int32)


def with_gpu(name, count_gpus):
    try:
        module = importlib.import_module(name)
        if count_gpus(module):
            return module
    except (ImportError, OSError, RuntimeError) as error:
        raise unittest.SkipTest(f"{name}: {error}") from None
    raise unittest.SkipTest(f"{name} sees no GPU")


class Case(unittest.TestCase):
    def check_bad_then_good(self, to_device, to_host):
        with hg.UnifiedTensor(X, "cuda:0") as feats:
            with self.assertRaisesRegex(IndexError, "id 65536 at position 1"):
                feats.gather(to_device(np.array([0, len(X)], np.int32)), check=True)
            assert_array_equal(to_host(feats[to_device(IDS)]), X[IDS])


class NumPy(Case):
    def test_rows_on_the_device(self):
        with hg.UnifiedTensor(X[:64], "cuda:0") as feats:
            rows = feats.gather([3, -1], device="cuda:0", route="direct")
            assert_array_equal(np.from_dlpack(rows.copy_to("cpu")), X[[3, 63]])


class Torch(Case):
    def setUp(self):
        self.torch = with_gpu("torch", lambda torch: torch.cuda.is_available())
        self.x, self.ids = self.torch.tensor(X), self.torch.tensor(IDS).long().cuda()
        self.feats = hg.UnifiedTensor(self.x, self.torch.device("cuda"))
        self.addCleanup(self.feats.close)

    def test_keys(self):
        ids, on_gpu = self.ids, self.x.cuda()
        pairs, mask = (ids, ids % 128), on_gpu[:, 0] > 0.5
        for key in (
            ids,
            ids[0],
            ids[:0],
            ids.view(2, -1).T,
            (ids, slice(5)),
            (ids, 3),
            pairs,
            mask,
        ):
            self.assertTrue(self.torch.equal(self.feats[key], on_gpu[key]))
        self.assertTrue(self.torch.equal(self.feats[ids.cpu()], self.x[ids.cpu()]))
        self.feats[ids[:1]] = -on_gpu[:1]
        self.feats.synchronize()
        assert_array_equal(self.x[IDS[0]], -X[0])

    def test_pinned_in_place_until_closed(self):
        self.assertTrue(self.x.is_pinned())
        self.x.share_memory_()
        assert_array_equal(self.feats[self.ids].cpu(), X[IDS])
        self.assertTrue(self.x.is_pinned())
        self.feats.close()
        self.assertFalse(self.x.is_pinned())

    def test_ids_made_late_on_a_side_stream(self):
        side = self.torch.cuda.Stream()
        side.wait_stream(self.torch.cuda.current_stream())
        with self.torch.cuda.stream(side):
            self.torch.cuda._sleep(100_000_000)
            assert_array_equal(self.feats[self.ids.flip(0)].cpu(), X[IDS[::-1]])
            self.torch.cuda._sleep(100_000_000)
        rows = self.feats.gather(self.ids.flip(0), stream=side)
        self.torch.zeros_like(self.ids)  # would reuse the ids' block, had it been let go
        side.synchronize()
        assert_array_equal(rows.cpu(), X[IDS[::-1]])

    def test_conversion_is_torchs(self):
        torch = self.torch
        floats = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
        for stored in (*floats, torch.float8_e4m3fn, torch.float8_e5m2):
            table = (self.x.double() / 3).to(stored)
            with hg.UnifiedTensor(table, "cuda:0") as feats:
                for to in floats:
                    rows = feats.gather(self.ids, dtype=to, route="direct")
                    self.assertTrue(torch.equal(rows.cpu(), table.to(to)[IDS]), (stored, to))

    def test_writes_on_a_side_stream_keep_the_cache_true(self):
        torch, feats, side = self.torch, self.feats, self.torch.cuda.Stream()
        expected = self.x.clone().index_fill_(0, self.ids.cpu(), 2)
        expected.index_add_(0, self.ids.cpu(), torch.ones(len(IDS), 128))
        feats.cache(4 << 20, scores=torch.bincount(self.ids, minlength=len(X)))
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
            feats[self.ids.flip(0)] = torch.full((len(IDS), 128), 2.0, device="cuda")
            feats.index_add_(self.ids, torch.ones(len(IDS), 128, device="cuda"), route="direct")
        assert_array_equal(feats[self.ids].cpu(), expected[IDS])
        assert_array_equal(feats[:], expected)
        self.assertGreater(feats.stats()["hit_rate"], 0.9)

    def test_tuning(self):
        plan = self.feats.tune(self.ids)["plan"]
        self.assertEqual(self.feats.plan(), plan)
        assert_array_equal(self.feats[self.ids].cpu(), X[IDS])

    def test_the_measured_default_on_a_large_table_that_is_written(self):
        torch, side = self.torch, self.torch.cuda.Stream()
        with hg.zeros((1 << 25, 16), device="cuda:0") as feats:
            expected, wrong = torch.zeros(feats.shape, device="cuda"), 0
            for call in range(120):
                ids = torch.randint(len(feats), (100_000,), device="cuda")
                if call % 3 == 0:
                    side.wait_stream(torch.cuda.current_stream())
                    with torch.cuda.stream(side):
                        torch.cuda._sleep(1_000_000)
                        feats[ids] = torch.full((len(ids), 16), 1.0 + call, device="cuda")
                    expected[ids] = 1.0 + call
                rows = feats.gather(ids.cpu() if call % 2 else ids, device="cuda:0")
                wrong += (rows != expected[ids]).sum()
            self.assertEqual(wrong, 0)
            self.assertGreater(feats.stats()["cpu_rows"], 0)

    def test_a_store_with_a_quantised_table(self):
        with tempfile.TemporaryDirectory() as path, self.feats.quantize() as small:
            store = hg.FeatureStore.create(path, device="cuda:0", residency="load")
            store["x"], store["small"] = self.x.cuda(), small
            side = self.torch.cuda.Stream()
            side.wait_stream(self.torch.cuda.current_stream())
            with self.torch.cuda.stream(side):
                rows = store.gather(self.ids, ["x", "small"], route="direct")
                assert_array_equal(rows["x"].cpu(), X[IDS])
                assert_array_equal(rows["small"].cpu(), small[IDS])

    def test_graph_capture(self):
        graph, ids = self.torch.cuda.CUDAGraph(), self.torch.zeros_like(self.ids)
        self.feats[ids]
        with self.torch.cuda.graph(graph):
            rows = self.feats[ids]
        ids.copy_(self.ids)
        graph.replay()
        assert_array_equal(rows.cpu(), X[IDS])

    def test_compile(self):
        feats = self.feats
        step = self.torch.compile(lambda ids: feats[ids] * 2, backend="aot_eager", fullgraph=True)
        for batch in (5, 9, 17):
            assert_array_equal(step(self.ids[:batch]).cpu(), 2 * X[IDS[:batch]])

    def test_compile_with_cuda_graphs(self):
        feats, ids = self.feats, self.ids.int()
        step = self.torch.compile(lambda ids: feats[ids.long()] * 2, mode="reduce-overhead")
        for _ in range(3):
            assert_array_equal(step(ids).cpu(), 2 * X[IDS])

    def test_strided_ids_that_another_stream_is_still_making(self):
        torch, side = self.torch, self.torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
            ids = self.ids.clone()
        rows = self.feats.gather(ids[::2], stream=side, check=True)
        assert_array_equal(rows.cpu(), X[IDS[::2]])

    def test_a_bad_id_and_then_a_good_one(self):
        self.check_bad_then_good(lambda ids: self.torch.tensor(ids).cuda(), lambda rows: rows.cpu())


class CuPy(Case):
    def setUp(self):
        self.cupy = with_gpu("cupy", lambda cupy: cupy.cuda.runtime.getDeviceCount())

    def test_a_side_stream_and_graph_capture(self):
        with (
            hg.UnifiedTensor(X, "cuda:0") as feats,
            self.cupy.cuda.Stream(non_blocking=True) as side,
        ):
            ids = self.cupy.asarray(IDS)
            rows = feats[ids]
            assert_array_equal(rows.get(), X[IDS])
            side.begin_capture()
            feats.gather(ids, out=rows)
            graph = side.end_capture()
            ids.set(IDS[::-1].copy())
            graph.launch(side)
            assert_array_equal(rows.get(), X[IDS[::-1]])

    def test_writes(self):
        ids, ones = self.cupy.asarray([3, 3]), self.cupy.ones((2, 128), "float32")
        with hg.zeros((8, 128), device="cuda:0") as feats:
            feats[ids] = ones
            feats.index_add_(ids, ones, route="direct")
            assert_array_equal(feats[3], np.full(128, 3))

    def test_a_bad_id_and_then_a_good_one(self):
        self.check_bad_then_good(self.cupy.asarray, lambda rows: rows.get())


class Jax(Case):
    def test_a_bad_id_and_then_a_good_one(self):
        jax = with_gpu("jax", lambda jax: jax.devices("gpu"))
        self.check_bad_then_good(jax.numpy.asarray, lambda rows: np.asarray(rows + 0))


def as_function(case):
    def run():
        result = case.run(unittest.TestResult())
        for _, why in result.skipped:
            raise unittest.SkipTest(why)
        for _, trace in result.errors + result.failures:
            raise AssertionError(trace)

    return run


if __name__ == "__main__":
    cases = unittest.defaultTestLoader.loadTestsFromModule(sys.modules[__name__])
    isolation.run_all({case.id(): as_function(case) for group in cases for case in group})
