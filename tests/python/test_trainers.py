"""What trainers do to a patched model: checkpointing, accumulation, mixed precision, adapters and quantized weights."""

import copy
import functools
import os

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers import Trainer, TrainingArguments

from hf_support import assert_same_bits, batch, make, three_models
from samebits import hf
from samebits.nn import losses
from training_support import KINDS, LONG, adapted, assert_same_gradients, distance, gradients, labelled, loss_of


def step(model, device="cpu", **sizes):
    return gradients(model, model(**labelled("right", device, **sizes)).loss)


def with_masters(model):
    """An FP32 copy whose weights round to the model's."""
    masters = copy.deepcopy(model).float()
    for weight in masters.parameters():
        weight.data *= 1 + 2**-11
    return masters


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", KINDS)
def test_checkpointing_changes_no_gradient(family, reentrant, device):
    model = hf.patch(make(family, device)).train()
    expected, calls = step(model, device), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.model.layers[1].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same_gradients(step(model, device), expected)
    assert len(calls) == 2


def test_checkpointing_keeps_its_own_positions_and_the_routers_gradient():
    model, (ids, _) = hf.patch(make("qwen3_moe")).train(), batch("none")
    positions, options = torch.arange(19)[None], {"labels": ids, "output_router_logits": True}
    expected = gradients(model, model(ids, **options).loss)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    loss = model(ids, position_ids=positions, **options).loss
    positions *= 3
    assert_same_gradients(gradients(model, loss), expected)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(ValueError, match="reentrant"):
        model(ids, **options)


def test_accumulation_adds_each_pass_to_the_gradients(device):
    model = hf.patch(make("qwen3_next", device))
    ids, _ = batch("none", device)
    first, second = (gradients(model, model(x, labels=x).loss) for x in (ids[:1], ids[1:]))
    expected = {name: second[name] + first[name] for name in first}
    model(ids[:1], labels=ids[:1]).loss.backward()
    assert_same_gradients({name: x.grad for name, x in model.named_parameters()}, expected)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next", "gpt_oss", "gemma2", "glm4_moe"])
def test_master_weights_have_the_bits_of_their_rounded_copy(family, device):
    rounded = make(family, device, tie_word_embeddings=False)
    masters, (ids, mask) = hf.patch(with_masters(rounded)).train(), batch("left", device)
    masters.gradient_checkpointing_enable()
    with torch.autocast(device, torch.bfloat16):
        loss = masters(**labelled("right", device)).loss
        drawn = hf.generate(masters, ids, attention_mask=mask, seeds=0, max_new_tokens=3)
    found = gradients(masters, loss)
    assert {x.dtype for x in found.values()} == {torch.float32}
    assert_same_gradients(found, step(hf.patch(rounded), device))
    assert_same_bits(drawn.logprobs, hf.score(rounded, drawn.sequences, attention_mask=drawn.attention_mask)[:, -3:])


def test_master_weights_are_refused_where_they_would_not_run_as_asked():
    masters, (ids, _) = make("llama", dtype=torch.float32), batch("none")
    for model, options in (masters, {"quantize": "fp8_row"}), (make("bert", dtype=torch.float32), {"strict": False}):
        with pytest.raises(TypeError, match="float32 weights"):
            hf.patch(model, **options)
    hf.patch(masters)
    for context in torch.no_grad(), torch.autocast("cpu", torch.float16):
        with context, pytest.raises(TypeError, match=r"float32 weights.*dtype=torch.bfloat16.*autocast"):
            masters(ids)


def test_fp16_trains_under_a_loss_scale(device):
    ours, stock, exact = three_models("llama", device, dtype=torch.float16)
    found = [gradients(x, 1024 * x(**labelled("right", device, lengths=LONG)).loss) for x in (ours, stock, exact)]
    assert distance(found[0], found[2]) <= 1.25 * distance(found[1], found[2])


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield Accelerator(mixed_precision="bf16", cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)


def test_a_forward_that_accelerate_has_wrapped(accelerator):
    rounded, (ids, _) = make("gemma2", tie_word_embeddings=False), batch("none")
    model = accelerator.prepare(hf.patch(with_masters(rounded)))
    assert_same_gradients(step(model), step(hf.patch(rounded)))
    assert_same_bits(model(ids, labels=ids).logits, rounded(ids).logits)
    assert_same_bits(hf.logprobs(model, ids), hf.score(rounded, ids))
    assert_same_bits(*(hf.generate(x, ids, seeds=0, max_new_tokens=3).logprobs for x in (model, rounded)))
    assert distance(hf.unpatch(model)(ids).logits, hf.unpatch(rounded)(ids).logits) < 0.05


def test_transformers_trainer_trains_and_evaluates(tmp_path, monkeypatch, accelerator):
    monkeypatch.setattr(losses, "CHUNK", 13)
    model, (ids, _) = hf.patch(make("qwen3", dtype=torch.float32)), batch("none")
    data = [{"input_ids": row, "labels": row} for row in ids]
    options = {
        "max_steps": 2,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
    }
    args = TrainingArguments(str(tmp_path), bf16=True, use_cpu=True, save_strategy="no", disable_tqdm=True, **options)
    trainer = Trainer(model, args, train_dataset=data)
    before = trainer.predict(data)
    assert_same_bits(torch.tensor(before.predictions), model(ids).logits)
    trainer.train()
    assert trainer.predict(data).metrics["test_loss"] < before.metrics["test_loss"] - 1


def test_other_wrappers_of_forward_are_refused(accelerator):
    with pytest.raises(ValueError, match="accelerate prepared before the patch"):
        hf.patch(accelerator.prepare(make("llama")))
    model, (ids, _) = accelerator.prepare(hf.patch(make("llama"))), batch("none")
    model(ids)
    forward = model.forward
    model.forward = functools.wraps(forward)(lambda *args: forward(*args))
    with pytest.raises(ValueError, match="replaced forward"):
        model(ids)


@pytest.mark.parametrize("adapters", ["separate", "merged"])
def test_lora_trains_before_or_after_the_patch(adapters, device):
    base = make("llama", device, tie_word_embeddings=False)
    before = hf.patch(adapted(copy.deepcopy(base)), adapters=adapters)
    after = adapted(hf.patch(copy.deepcopy(base), adapters=adapters))
    models = before, after, adapted(copy.deepcopy(base)), adapted(base.float())
    ours, again, stock, exact = (step(model, device, lengths=LONG) for model in models)
    assert all("lora" in name for name in ours)
    assert distance(ours, exact) <= 1.25 * distance(stock, exact)
    assert_same_gradients(again, ours)
    drawn = hf.generate(before, batch("none", device)[0], seeds=0, max_new_tokens=3)
    assert_same_bits(hf.logprobs(after, drawn.sequences)[:, -3:], drawn.logprobs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_merged_adapters_have_the_bits_of_the_merged_model(dtype, device):
    model = hf.patch(make("qwen2", device, dtype, tie_word_embeddings=False), adapters="merged")
    ids, _ = batch("none", device)
    with torch.autocast(device, torch.bfloat16):
        base, wrapper = hf.score(model, ids), adapted(model, lora_alpha=7)
        expected = hf.logprobs(wrapper, ids)
        with wrapper.disable_adapter():
            assert_same_bits(hf.score(wrapper, ids), base)
    assert distance(expected, base) > 0.01
    assert_same_bits(hf.score(wrapper.merge_and_unload().bfloat16(), ids), expected)


def test_what_merged_adapters_cannot_do_is_named():
    ids, _ = batch("none")
    with pytest.raises(ValueError, match="tied to the embedding"):
        hf.patch(adapted(make("llama")), adapters="merged")
    with pytest.raises(ValueError, match="whose weight is quantized"):
        hf.patch(adapted(make("qwen3")), quantize="fp8_row", adapters="merged")
    with pytest.raises(ValueError, match="dropout"):
        hf.patch(adapted(make("qwen3"), lora_dropout=0.1), adapters="merged").train()(ids)
    with pytest.raises(ValueError, match="adapter_names"):
        hf.patch(adapted(make("qwen3")), adapters="merged").eval()(ids, adapter_names=["default"] * 3)


@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", "fp8_128x128"), ("qwen3", "nvfp4")])
def test_quantized_weights_pass_gradients_on(family, format, device):
    model, (ids, _) = hf.patch(make(family, device, num_experts_per_tok=5), quantize=format), batch("none", device)
    logprobs = hf.logprobs(model, ids)
    assert_same_bits(logprobs, hf.score(model, ids))
    ours = gradients(model, loss_of(logprobs))
    dequantized = gradients(hf.patch(hf.unpatch(model)), loss_of(hf.logprobs(model, ids)))
    assert "model.embed_tokens.weight" in ours
    assert distance(dequantized, ours) < 0.3
