"""The chunked loss against transformers' own."""

import peft
import pytest
import torch
import transformers

from ckpt_trainer.data.batches import Batch
from ckpt_trainer.strategies import loss as chunked
from ckpt_trainer.strategies.loss import Loss
from fixtures import memory, tiny

CPU = torch.device("cpu")


def other(name, **settings):
    cls = getattr(transformers, name)
    torch.manual_seed(0)
    return cls(cls.config_class(**{**tiny.MODELS["llama"][1], **settings})).eval()


def adapted(**lora):
    return peft.get_peft_model(tiny.model(), peft.LoraConfig(init_lora_weights=False, **lora))


MODELS = {
    "untied": (tiny.model, True),
    "tied": (lambda: tiny.model("gpt2"), True),
    "bias": (lambda: other("PhiForCausalLM"), True),
    "frozen": (lambda: adapted(target_modules=["q_proj"]), True),
    "saved": (lambda: adapted(target_modules=["q_proj"], modules_to_save=["lm_head"]), True),
    "lora-on-head": (lambda: adapted(target_modules=["lm_head"]), False),
    "capped": (lambda: other("Gemma2ForCausalLM", final_logit_softcapping=0.1, head_dim=8), False),
    "scaled": (lambda: other("CohereForCausalLM", logit_scale=3.0), False),
}


def gradients(model, value):
    model.zero_grad()
    (value / 7).backward()
    return value.detach(), {n: p.grad for n, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", MODELS)
def test_the_value_and_the_gradients_are_those_of_transformers(kind, dtype, monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK_ELEMENTS", 5 * tiny.VOCABULARY)
    make, is_plain = MODELS[kind]
    model, draw = make(), torch.Generator().manual_seed(0)
    ids = torch.randint(256, (3, 11), generator=draw)
    mask = torch.arange(11) < torch.tensor([[11], [4], [8]])
    labels = ids.masked_fill(~mask | (torch.rand(ids.shape, generator=draw) < 0.3), -100)
    rows, columns = (labels[:, 1:] >= 0).nonzero(as_tuple=True)
    batch = Batch(ids, rows * 11 + columns, labels[rows, columns + 1])

    loss = Loss(model, model, dtype, CPU)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype != torch.float32):
        ours = loss.summed(batch)
        theirs = model(input_ids=ids, attention_mask=mask, labels=labels).loss * len(rows)

    assert loss.is_chunked == is_plain
    tolerance = 1e-5 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(
        gradients(model, ours), gradients(model, theirs), atol=tolerance, rtol=tolerance
    )


def test_the_logits_are_never_whole(monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK_ELEMENTS", 1 << 19)
    model = tiny.adapt(tiny.model(vocab_size=20_000))
    positions = torch.arange(511)
    batch = Batch(torch.zeros((1, 512), dtype=torch.int64), positions, positions)
    loss = Loss(model, model, torch.float32, CPU)
    assert memory.peak_allocated(lambda: loss.summed(batch).backward()) < 512 * 20_000 * 4 / 5
