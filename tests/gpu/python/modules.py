"""`hostgather.torch`'s modules and optimisers with CUDA ids, beside torch's own on the GPU."""

import unittest


class Modules(unittest.TestCase):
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

    def test_collections_train_as_they_do_on_the_cpu(self):
        torch, hgt = self.torch, self.hgt
        lengths = torch.full((64,), 5)
        batch = hgt.KeyedJaggedTensor.from_lengths_sync(
            list("abcd"), self.ids.flatten().cpu(), lengths
        )
        for kind in (hgt.EmbeddingBagCollection, hgt.EmbeddingCollection):
            states = []
            for device in ("cuda", "cpu"):
                torch.manual_seed(0)
                shared = hgt.EmbeddingBagConfig(500, 48, "shared", feature_names=["c", "a"])
                model = kind([hgt.EmbeddingBagConfig(500, 8, "d"), shared], device=device)
                model.cache(30_000)
                optimizer = hgt.optim.RowwiseAdagrad(model.parameters(), eps=1e-3)
                for _ in range(3):
                    optimizer.zero_grad()
                    result = model(batch.to(device))
                    rows = (
                        [each.values() for each in result.values()]
                        if isinstance(result, dict)
                        else [result.values()]
                    )
                    sum(each.sin().sum() for each in rows).backward()
                    optimizer.step()
                states.append(model.state_dict())
            torch.testing.assert_close(*states)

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
