"""`hf.load` uses every tensor and loads every weight, or names the tensor. Its options are `from_pretrained`'s."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from hf_support import assert_same_bits, make, publish_fp8, publish_mxfp4
from samebits import hf

IDS = torch.arange(1, 9)[None]
UP = "model.layers.1.mlp.up_proj.weight"
EXPERT = "model.layers.1.mlp.experts.{}.up_proj.weight"
BLOCKS = "model.layers.1.mlp.experts.down_proj_blocks"
SCALES = "model.layers.1.mlp.experts.down_proj_scales"


def publish(kind, family, folder, **changes):
    model = make(family)
    {"bf16": type(model).save_pretrained, "fp8": publish_fp8, "mxfp4": publish_mxfp4}[kind](model, folder, **changes)
    return folder / "model.safetensors"


def without(prefix):
    return lambda tensors: {name: x for name, x in tensors.items() if not name.startswith(prefix)}


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors.get(name)).contiguous()}


def one_scale_a_tensor(tensors):
    return {name.removesuffix("_inv"): x.max() if name.endswith("_inv") else x for name, x in tensors.items()}


def renumbered(tensors):
    return {name.replace("experts.4.", "experts.5."): x for name, x in tensors.items()}


@pytest.mark.parametrize(
    ("kind", "family", "damage", "message"),
    [
        ("bf16", "qwen3", without(UP), f"lacks {UP}"),
        ("bf16", "qwen3", changed(UP[:-6] + "bias", lambda _: torch.ones(96)), "not use: .*up_proj.bias"),
        ("bf16", "qwen3", changed(UP, lambda x: x[1:]), rf"{UP} of shape \[95, 64\]"),
        ("bf16", "qwen3", changed(UP, lambda x: x.to(torch.int8)), f"{UP} is torch.int8"),
        ("bf16", "qwen3", changed(UP, lambda x: x.to(torch.float8_e4m3fn)), f"{UP} is torch.float8_e4m3fn"),
        ("bf16", "qwen3_moe", without(EXPERT.format(2)), f"lacks {EXPERT.format(2)}"),
        ("bf16", "qwen3_moe", renumbered, r"lacks .*experts\.4\."),
        ("bf16", "qwen3_moe", changed(EXPERT.format(3), lambda x: x[1:]), f"{EXPERT.format(3)} has shape"),
        ("fp8", "qwen3", one_scale_a_tensor, "lacks .*weight_scale_inv"),
        ("fp8", "qwen3", without(UP), f"lacks {UP}"),
        ("fp8", "qwen3", without(f"{UP}_scale_inv"), f"lacks {UP}_scale_inv"),
        ("fp8", "qwen3", changed(UP, lambda x: x.bfloat16()), f"{UP} has scales and is torch.bfloat16"),
        ("fp8", "qwen3", changed(UP, lambda x: x[1:]), rf"{UP} of shape \[95, 64\]"),
        ("fp8", "qwen3", changed(f"{UP}_scale_inv", lambda x: x.repeat(96, 1)), f"{UP}_scale_inv is .* shape"),
        ("fp8", "qwen3", changed(f"{UP}_scale_inv", lambda x: x.byte()), f"{UP}_scale_inv is torch.uint8"),
        ("fp8", "qwen3", changed("model.norm.weight", lambda x: x[:1]), r"model.norm.weight of shape \[1\]"),
        ("fp8", "qwen3", changed(UP[:-6] + "input_scale", lambda _: torch.ones(())), "not use: .*input_scale"),
        ("fp8", "qwen3_moe", without(EXPERT.format(4)), f"lacks {EXPERT.format(4)}"),
        ("fp8", "qwen3_moe", without("model.layers.1.mlp.experts.4."), r"layers.1.mlp.experts.down_proj of shape \[4,"),
        ("mxfp4", "gpt_oss", without(SCALES), "lacks .*down_proj_scale"),
        ("mxfp4", "gpt_oss", changed(SCALES, lambda x: x.float()), f"{SCALES} is torch.float32"),
        ("mxfp4", "gpt_oss", changed(BLOCKS, lambda x: x[:, 1:]), f"{SCALES} is .* shape"),
        ("mxfp4", "gpt_oss", changed(BLOCKS, lambda x: x.flatten(-2)), f"{BLOCKS} has shape"),
        ("mxfp4", "gpt_oss", without((BLOCKS, SCALES)), "lacks a quantized .*experts.down_proj"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_its_tensors_name(kind, family, damage, message, tmp_path):
    file = publish(kind, family, tmp_path)
    save_file({name: x.clone() for name, x in damage(load_file(file)).items()}, file)
    with pytest.raises(ValueError, match=message):
        hf.load(tmp_path)


@pytest.mark.parametrize("kind", ["bf16", "fp8"])
def test_a_projection_that_every_expert_lacks_is_named(kind, tmp_path):
    file = publish(kind, "qwen3_moe", tmp_path)
    save_file({name: x.clone() for name, x in load_file(file).items() if ".up_proj" not in name}, file)
    with pytest.raises(ValueError, match="up_proj"):
        hf.load(tmp_path)


def test_a_16_bit_head_that_the_config_does_not_exempt_is_named(tmp_path):
    publish("fp8", "qwen3", tmp_path, modules_to_not_convert=["model.embed_tokens"])
    with pytest.raises(ValueError, match=r"lacks lm_head.weight_scale_inv.*modules_to_not_convert"):
        hf.load(tmp_path)


def test_every_shard_is_checked(tmp_path):
    model = make("qwen3")
    model.save_pretrained(tmp_path, max_shard_size="60KB", variant="small")
    assert_same_bits(hf.load(tmp_path, variant="small")(IDS).logits, hf.patch(model)(IDS).logits)
    last = max(tmp_path.glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"can't read the weights in .*{last.name}"):
        hf.load(tmp_path, variant="small")


def test_a_pickled_checkpoint_is_checked(tmp_path):
    model = make("qwen3")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same_bits(hf.load(tmp_path)(IDS).logits, hf.patch(model)(IDS).logits)
    torch.save(changed(UP, lambda x: x.to(torch.int8))(model.state_dict()), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=f"{UP} is torch.int8"):
        hf.load(tmp_path)


@pytest.mark.parametrize("kind", ["bf16", "fp8"])
def test_options_mean_what_they_do_to_from_pretrained(kind, tmp_path):
    publish(kind, "qwen3", tmp_path / "inner")
    options = {"max_position_embeddings": 77, "torch_dtype": torch.float16, "attn_implementation": "eager"}
    model, report = hf.load(tmp_path, subfolder="inner", output_loading_info=True, **options)
    assert (model.config.max_position_embeddings, model(IDS).logits.dtype) == (77, torch.float16)
    assert not report["missing_keys"]
    assert hf.unpatch(model).config._attn_implementation == "eager"

    config = AutoConfig.from_pretrained(tmp_path / "inner", rms_norm_eps=0.5)
    assert hf.load(tmp_path / "inner", config=config).model.norm.variance_epsilon == 0.5
    with pytest.raises(TypeError, match="no_such_option"):
        hf.load(tmp_path / "inner", no_such_option=1)
