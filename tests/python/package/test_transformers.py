"""A Hugging Face model with its input embedding swapped for ours.

The model is a tiny GPT-2 with random weights, or the one that HOSTGATHER_TEST_MODEL names, such as
distilbert/distilgpt2.
"""

import os

import pytest
import torch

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
