"""`hostgather.torch`'s modules and optimisers with CUDA ids, beside torch's own on the GPU."""

import copy
import io
import tempfile
import unittest

import hostgather as hg


class WithTorch(unittest.TestCase):
    def setUp(self):
        try:
            import torch
        except ImportError as error:
            raise unittest.SkipTest(f"torch: {error}") from None
        if not torch.cuda.is_available():
            raise unittest.SkipTest("torch sees no GPU")
        import hostgather.torch as hgt

        self.torch, self.hgt = torch, hgt
        self.ids = torch.randint(500, (64, 5), device="cuda")

    def assert_same_on_both_devices(self, train):
        results = []
        for device in ("cuda", "cpu"):
            self.torch.manual_seed(0)
            results.append(train(device))
        self.torch.testing.assert_close(*results, check_device=False, rtol=1e-4, atol=1e-4)


class Modules(WithTorch):
    def pair(self, kind, **options):
        """Our model and torch's, with the same first values."""
        torch, models = self.torch, []
        for home in (self.hgt, torch.nn):
            torch.manual_seed(0)
            table = getattr(home, kind)(500, 32, padding_idx=7, **options)
            models.append(torch.nn.Sequential(table, torch.nn.Linear(32, 1)).to("cuda"))
        return models

    def train_both(self, ours, theirs, call=lambda model: model):
        torch = self.torch
        for model, home in [(ours, self.hgt.optim), (theirs, torch.optim)]:
            optimizer, scaler = home.Adagrad(model.parameters(), eps=1e-3), torch.amp.GradScaler()
            forward = call(model)
            for _ in range(3):
                optimizer.zero_grad()
                for ids in self.ids.chunk(2):
                    scaler.scale(forward(ids).square().mean()).backward()
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                scaler.step(optimizer)
                scaler.update()
        self.assertTrue(ours.state_dict()["0.weight"].is_cpu)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), check_device=False)

    def test_training(self):
        self.train_both(*self.pair("Embedding"))
        for mode in ("sum", "mean", "max"):
            self.train_both(*self.pair("EmbeddingBag", mode=mode))

    def test_compiled_training(self):
        def compiled(model):
            return self.torch.compile(model, fullgraph=True, backend="aot_eager")

        self.train_both(*self.pair("EmbeddingBag"), compiled)

    def test_a_move_takes_no_device_memory_and_a_new_type_reaches_the_rows(self):
        torch, module = self.torch, self.hgt.Embedding(1 << 16, 128)
        before = torch.cuda.memory_allocated()
        module.to("cuda", torch.bfloat16)
        self.assertEqual((module.weight.is_cuda, torch.cuda.memory_allocated()), (True, before))
        expected = module.table[self.ids.cpu()].to("cuda", torch.bfloat16)
        self.assertTrue(torch.equal(module(self.ids), expected))

    def test_a_negative_id(self):
        module = self.hgt.Embedding(500, 32, device="cuda")
        with self.assertRaises(IndexError):
            module(-1 - self.ids)
            module.table.synchronize()

    def test_an_offloaded_model_trains_under_autocast(self):
        torch, hgt = self.torch, self.hgt
        theirs = torch.nn.Sequential(torch.nn.Embedding(500, 32), torch.nn.Linear(32, 1))
        ours = hgt.offload(copy.deepcopy(theirs))
        autocast = torch.autocast("cuda", torch.bfloat16)
        self.train_both(ours.to("cuda"), theirs.to("cuda"), lambda m: autocast(m.forward))

    def test_a_snapshot_on_the_host_stays_as_it_was(self):
        torch, (model, _) = self.torch, self.pair("Embedding")
        optimizer, weight = self.hgt.optim.Adagrad(model.parameters()), model[0].weight

        def step():
            model(self.ids).sum().backward()
            optimizer.step()
            return [
                weight.data[:400].cpu(),
                weight.detach().cpu(),
                optimizer.state[weight]["sum"].cpu(),
            ]

        first = step()
        kept, second = copy.deepcopy(first), step()
        torch.testing.assert_close(first, kept)
        self.assertFalse(any(map(torch.equal, first, second)))

    def test_training_resumes_from_either_kind_of_checkpoint(self):
        torch, hgt = self.torch, self.hgt

        def new():
            model = self.pair("EmbeddingBag")[0]
            return model, hgt.optim.Adam(model.parameters(), lr=0.1, eps=1e-3)

        def step(model, optimizer):
            optimizer.zero_grad()
            model(self.ids).square().mean().backward()
            # So that the step is still queued when the checkpoint is made.
            torch.cuda._sleep(100_000_000)
            optimizer.step()
            return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

        first, file = new(), io.BytesIO()
        with tempfile.TemporaryDirectory() as folder:
            hgt.save(step(*first), hg.FeatureStore.create(folder))
            torch.save(step(*new()), file)
            file.seek(0)
            expected = step(*first)["model"]
            for saved in (hgt.load(hg.FeatureStore.open(folder)), torch.load(file)):
                model, optimizer = new()
                model.load_state_dict(saved["model"])
                optimizer.load_state_dict(saved["optimizer"])
                torch.testing.assert_close(step(model, optimizer)["model"], expected)


class Collections(WithTorch):
    def batch(self, device, ids=None, **options):
        ids, lengths = (self.ids if ids is None else ids).flatten().cpu(), self.torch.full((64,), 5)
        make = self.hgt.KeyedJaggedTensor.from_lengths_sync
        return make(list("abcd"), ids, lengths, **options).to(device)

    def collection(self, device, kind="EmbeddingBagCollection", **options):
        hgt = self.hgt
        shared = hgt.EmbeddingBagConfig(500, 48, "shared", feature_names=["c", "a"])
        tables = [hgt.EmbeddingBagConfig(500, 8, "d"), shared]
        model = getattr(hgt, kind)(tables, device=device, **options)
        return model, hgt.optim.RowwiseAdagrad(model.parameters(), eps=1e-3)

    def train(self, model, optimizer, batch, passes=1):
        for _ in range(3):
            optimizer.zero_grad()
            for _ in range(passes):
                result = model(batch)
                parts = result.values() if isinstance(result, dict) else [result]
                sum(part.values().sin().sum() for part in parts).backward()
            optimizer.step()
        return model.state_dict()

    def test_with_a_cache_or_the_split_route(self):
        def train(device):
            states = []
            for kind in ("EmbeddingBagCollection", "EmbeddingCollection"):
                for cached_bytes, plan in [(30_000, "auto"), (0, "route=split,cpu_share=0.6")]:
                    model, optimizer = self.collection(device, kind)
                    model.cache(cached_bytes)
                    for module in model.modules():
                        if device != "cpu" and isinstance(module, self.hgt.EmbeddingBag):
                            module.table.set_plan(plan)
                    states.append(self.train(model, optimizer, self.batch(device)))
            return states

        self.assert_same_on_both_devices(train)

    def test_with_weights_and_accumulation(self):
        def train(device):
            batch = self.batch(device, weights=self.torch.rand(self.ids.numel()))
            return self.train(*self.collection(device, is_weighted=True), batch, passes=2)

        self.assert_same_on_both_devices(train)

    def test_compiled(self):
        def train(device):
            model, optimizer = self.collection(device)
            model.compile(backend="aot_eager")
            return self.train(model, optimizer, self.batch(device))

        self.assert_same_on_both_devices(train)

    def test_a_bad_id_changes_no_table(self):
        (model, optimizer), ids = self.collection("cuda"), self.ids.clone()
        before, ids[-1, -1] = copy.deepcopy(model.state_dict()), 500
        with self.assertRaisesRegex(IndexError, "500"):
            self.train(model, optimizer, self.batch("cuda", ids))
            model.embedding_bags["d"].table.synchronize()
        self.torch.testing.assert_close(model.state_dict(), before)


class TablesThatGrow(WithTorch):
    def test_growth_and_eviction_behind_queued_work(self):
        torch, hgt = self.torch, self.hgt

        def train(device):
            rows = hgt.DynamicEmbedding(32, seed=1).to(device)
            bags = hgt.DynamicEmbeddingBag(32, seed=2, max_rows=30_000, evict="lru").to(device)
            optimizer = hgt.optim.Adagrad([*rows.parameters(), *bags.parameters()], eps=1e-2)
            for step in range(12):
                ids = torch.randint(8000 * step, 8000 * step + 20_000, (4000, 3)) * 1_000_003
                ids = ids.to(device) if step % 3 == 0 else ids
                optimizer.zero_grad()
                torch.cuda._sleep(20_000_000)
                (rows(ids).sum(1) * bags(ids)).sin().sum().backward()
                optimizer.step()
            return [table.eval()(torch.as_tensor(table.ids())[:, None]) for table in (rows, bags)]

        self.assert_same_on_both_devices(train)
