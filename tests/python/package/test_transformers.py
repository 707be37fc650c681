"""A Hugging Face model with its embeddings on the host.

The model is a tiny GPT-2 with random weights, or the one that HOSTGATHER_TEST_MODEL names, such as
distilbert/distilgpt2.
"""

import copy
import os

import pytest
import torch

import hostgather as hg
import hostgather.torch as hgt

transformers = pytest.importorskip("transformers")
Model = transformers.AutoModelForCausalLM
IDS = torch.tensor([[5, 9, 5, 63, 0], [1, 2, 3, 4, 5]])


@pytest.fixture
def model():
    if name := os.environ.get("HOSTGATHER_TEST_MODEL"):
        return Model.from_pretrained(name).eval()
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return Model.from_config(
        transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)
    ).eval()


def swap(model, freeze):
    rows = model.get_input_embeddings().weight.detach().clone()
    model.set_input_embeddings(hgt.Embedding.from_pretrained(rows, freeze))
    # The output layer keeps the rows that it had, and no longer shares them.
    model.config.tie_word_embeddings = False


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_logits_and_generated_text_are_identical(model, dtype):
    ours = hgt.Embedding.from_pretrained(model.get_input_embeddings().weight)
    model.to(dtype)
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    logits, text = model(IDS).logits, model.generate(IDS[1:], **options)
    model.set_input_embeddings(ours)
    assert model.to(dtype).dtype == dtype and torch.equal(model(IDS).logits, logits)
    assert torch.equal(model.generate(IDS[1:], **options), text)


def test_a_trained_model_is_saved_for_plain_torch(model, tmp_path):
    swap(model, freeze=False)
    before = model(IDS, labels=IDS)
    before.loss.backward()
    hgt.optim.Adagrad(model.get_input_embeddings().parameters(), lr=1e-3).step()
    after = model(IDS, labels=IDS)
    model.save_pretrained(tmp_path)
    assert after.loss < before.loss
    assert torch.equal(Model.from_pretrained(tmp_path)(IDS).logits, after.logits)


def test_offload_keeps_a_scaled_embeddings_logits_and_its_padding():
    sizes = {"vocab_size": 64, "d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2}
    config = transformers.BartConfig(**sizes, scale_embedding=True, tie_word_embeddings=False)
    model = Model.from_config(config).eval()
    logits = model(IDS).logits
    embedding = hgt.offload(model).get_input_embeddings()
    assert isinstance(embedding, hgt.Embedding) and torch.equal(model(IDS).logits, logits)
    model(IDS, labels=IDS).loss.backward()
    trained = embedding.weight.grad.coalesce().indices()[0].tolist()
    assert trained == sorted(set(IDS.flatten().tolist()) - {config.pad_token_id})


def test_offload_leaves_an_embedding_that_is_tied_to_the_output_layer(model):
    with pytest.warns(UserWarning, match="wte cannot move.* tied to lm_head.weight"):
        hgt.offload(model)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert isinstance(model.transformer.wpe, hgt.Embedding)


@pytest.mark.parametrize("rows, mean_resizing", [(70, False), (70, True), (64 - 8, True)])
def test_resize_token_embeddings_gives_torchs_rows(model, rows, mean_resizing):
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    models, ids = [hgt.offload(copy.deepcopy(model)), model], torch.tensor([[rows - 1, 3]])
    for each, optim in zip(models, (hgt.optim, torch.optim), strict=True):
        torch.manual_seed(0)
        each.resize_token_embeddings(rows, mean_resizing=mean_resizing)
        each(ids, labels=ids).loss.backward()
        optim.SGD(each.parameters(), lr=0.1).step()
    assert len(models[0].get_input_embeddings().table) == rows
    torch.testing.assert_close(*(each.state_dict() for each in models))


@pytest.mark.parametrize("quantised", [False, True])
@torch.no_grad()
def test_save_pretrained_keeps_a_table_that_takes_no_writes(model, quantised, tmp_path):
    model.save_pretrained(tmp_path / "first")
    table = hg.open(tmp_path / "first", key="transformer.wte.weight")
    model.set_input_embeddings(
        hgt.Embedding.from_pretrained(table.quantize() if quantised else table)
    )
    model.config.tie_word_embeddings = False
    model.save_pretrained(tmp_path / "second")
    assert torch.equal(Model.from_pretrained(tmp_path / "second")(IDS).logits, model(IDS).logits)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_trainer_trains_and_resumes_with_no_wrapper(model, tmp_path):
    def train(model, folder, resume=None):
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            weight_decay=0.1,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        transformers.Trainer(
            model,
            arguments,
            train_dataset=[{"input_ids": ids, "labels": ids} for ids in IDS],
            optimizer_cls_and_kwargs=(hgt.optim.AdamW, {"lr": 0.01}),
        ).train(resume and str(tmp_path / resume))
        return model.state_dict()

    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    ours = train(hgt.offload(copy.deepcopy(model)), "ours")
    resumed = train(hgt.offload(copy.deepcopy(model)), "resumed", "ours/checkpoint-2")
    dense = train(model, "dense")
    torch.testing.assert_close(resumed, ours)
    # Each step has all of IDS, so only rows that are never looked up differ: torch decays them.
    for name, rows in [("wte", IDS), ("wpe", torch.arange(5))]:
        key = f"transformer.{name}.weight"
        torch.testing.assert_close(ours[key][rows], dense[key][rows], atol=1e-4, rtol=0)
