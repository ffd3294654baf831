"""`quantize=`, and checkpoints with the names and layouts of the published ones."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3_5Config, Qwen3_5ForConditionalGeneration

import samebits as sb
from hf_support import assert_same_bits, batch, make, publish_fp8, publish_mxfp4
from samebits import hf
from samebits.cli.models import load_without_weights


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def distance(ours, theirs):
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm())


@pytest.mark.parametrize(
    ("family", "format", "limit"),
    [
        *(("qwen3_next", f"fp8_{kind}", 0.2) for kind in ("tensor", "row", "1x128", "128x128")),
        *(("gpt_oss", format, 0.04) for format in ("mxfp8", "mxfp4", "nvfp4")),
    ],
)
def test_a_quantized_model_is_the_stock_one_on_its_rounded_weights(family, format, limit, device, tmp_path):
    """FP8 formats round the activations too."""
    model, ids = make(family, device, num_experts_per_tok=5), batch("none", device)[0]
    layout = {name: (weight.shape, weight.dtype) for name, weight in model.state_dict().items()}
    size, weight = model.get_memory_footprint(), model.model.layers[1].self_attn.o_proj.weight

    ours = hf.patch(model, quantize=format)(ids).logits
    assert model.get_memory_footprint() < 0.65 * size
    assert model.lm_head.weight.dtype == torch.bfloat16
    with pytest.raises(ValueError, match="saving after quantize="):
        model.save_pretrained(tmp_path)

    hf.unpatch(model).save_pretrained(tmp_path)
    assert {name: (weight.shape, weight.dtype) for name, weight in model.state_dict().items()} == layout
    rounded = sb.quantize(weight, format).dequantize(out_dtype=torch.bfloat16)
    assert torch.equal(model.model.layers[1].self_attn.o_proj.weight, rounded)
    assert distance(ours, model(ids).logits) < limit


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_next"])
def test_a_block_fp8_checkpoint_runs_from_its_own_tensors(family, device, tmp_path):
    model = make(family, hidden_size=192, moe_intermediate_size=256)  # several blocks each way, and a partial one
    ids = batch("none", device)[0]
    tensors = publish_fp8(model, tmp_path)
    assert family == "qwen3" or "model.layers.0.mlp.experts.4.up_proj.weight_scale_inv" in tensors
    loaded = hf.load(tmp_path, strict=True).to(device)
    assert_same_bits(loaded(ids).logits, hf.patch(model.to(device), quantize="fp8_128x128")(ids).logits)
    assert hf.model_kernels(load_without_weights(tmp_path, "bfloat16")) == hf.model_kernels(model)

    loaded.save_pretrained(tmp_path / "again")
    assert json.loads((tmp_path / "again/config.json").read_text())["quantization_config"]["quant_method"] == "fp8"
    assert_same_bits(hf.load(tmp_path / "again").to(device)(ids).logits, loaded(ids).logits)


@pytest.mark.parametrize("format", [None, "fp8_128x128"])
def test_the_text_model_is_taken_from_a_qwen3_5_checkpoint(format, tmp_path):
    text, ids = make("qwen3_5_text"), batch("none")[0]
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
    whole = Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=text.config.to_dict(), vision_config=tower))
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    if format:
        publish_fp8(whole, tmp_path)
    else:
        whole.save_pretrained(tmp_path)
    assert_same_bits(hf.load(tmp_path, strict=True)(ids).logits, hf.patch(text, quantize=format)(ids).logits)
    assert hf.model_kernels(load_without_weights(tmp_path, "bfloat16")) == hf.model_kernels(text)


def test_scales_may_be_stored_in_bf16(tmp_path):
    model, ids = make("qwen3_moe", num_experts_per_tok=5), batch("none")[0]
    publish_fp8(model, tmp_path, torch.bfloat16)
    assert distance(hf.load(tmp_path)(ids).logits, model(ids).logits) < 0.25


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"activation_scheme": "static"}, {}, "lacks .*input_scale"),
        ({"activation_scheme": "sometimes"}, {}, "activation_scheme 'sometimes'"),
        ({"weight_block_size": [64, 64]}, {}, r"weight_block_size of \[64, 64\]"),
        ({"quant_method": "awq"}, {}, "quantized with awq"),
        ({}, {"quantization_config": {"dequantize": True}}, "quantization_config= for a checkpoint"),
        ({}, {"quantize": "mxfp4"}, "in fp8_128x128 already"),
    ],
)
def test_other_checkpoints_are_refused(changes, options, message, tmp_path):
    publish_fp8(make("qwen3"), tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        hf.load(tmp_path, **options)


def test_an_mxfp4_checkpoint_runs_from_its_own_tensors(device, tmp_path):
    """The oracle is transformers' own reading of the blocks."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, ids = make("gpt_oss"), batch("none", device)[0]
    tensors = publish_mxfp4(model, tmp_path)
    for name, weight in model.named_parameters():
        if f"{name}_blocks" in tensors:
            weight.copy_(convert_moe_packed_tensors(tensors[f"{name}_blocks"], tensors[f"{name}_scales"]))
    loaded = hf.load(tmp_path, strict=True)
    experts = loaded.model.layers[0].mlp.experts
    assert torch.equal(experts.down_proj, tensors["model.layers.0.mlp.experts.down_proj_blocks"].flatten(-2))
    assert hf.model_kernels(load_without_weights(tmp_path, "bfloat16")) == hf.model_kernels(loaded)

    stock = model.to(device)(ids).logits
    assert_same_bits(loaded.to(device)(ids).logits, hf.patch(model)(ids).logits)
    assert_same_bits(hf.unpatch(loaded)(ids).logits, stock)
    assert not hasattr(loaded.config, "quantization_config")


@pytest.mark.parametrize(
    ("family", "format"),
    [("qwen3_moe", "fp8_128x128"), ("qwen3_5_moe_text", "fp8_128x128"), ("qwen3_next", "nvfp4"), ("gpt_oss", "mxfp4")],
)
def test_models_of_the_published_sizes_are_within_the_operators_limits(family, format):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family), dtype=torch.bfloat16)
    assert set(hf.model_kernels(model, quantize=format)) - set(hf.model_kernels(model))
