"""Checkpoints that llm-compressor and ModelOpt wrote. tests/data/published/write.py says what comes with each."""

import copy
import json
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3_5Config, Qwen3_5ForConditionalGeneration

import samebits as sb
from hf_support import assert_same_bits, make, publish, publish_fp8, publish_mxfp4
from samebits import hf, nn
from samebits.cli.models import load_generator, load_without_weights
from samebits.hf import weights
from samebits.nn import published
from samebits.nn.schemes import Quantization

DATA = Path(__file__).parents[1] / "data" / "published"
# The formats of the weights and of the activations: in q_proj, and in the MLP or the experts.
FORMATS = {
    "ct_fp8_tensor": (("fp8_tensor", "fp8_tensor"), ("fp8_row", "fp8_tensor")),
    "ct_fp8_channel": (("fp8_row", "fp8_row"), ("fp8_row", "fp8_row")),
    "ct_fp8_block": (("fp8_128x128", "fp8_1x128"), ("fp8_128x128", "fp8_1x128")),
    "ct_nvfp4": (("nvfp4", None), ("nvfp4", None)),
    "ct_mixed": (("fp8_row", "fp8_row"), ("nvfp4", None)),
    "modelopt_fp8_tensor": (("fp8_tensor", "fp8_tensor"), ("fp8_row", "fp8_tensor")),
    "modelopt_fp8_channel": (("fp8_row", "fp8_row"), ("fp8_row", "fp8_row")),
    "modelopt_fp8_block": ((None, None), ("fp8_128x128", None)),
    "modelopt_nvfp4": ((None, None), ("nvfp4", None)),
    "modelopt_mixed": (("fp8_tensor", "fp8_tensor"), ("nvfp4", None)),
}
LAYER = "model.layers.0"
Q, EXPERTS = f"{LAYER}.self_attn.q_proj", f"{LAYER}.mlp.experts"
IDS = torch.arange(1, 9)[None]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def distance(ours, theirs):
    return float((ours.float().cpu() - theirs.float().cpu()).norm() / theirs.float().norm())


def logits(model):
    return model(IDS.to(model.device)).logits


def tensors_of(name):
    return load_file(DATA / name / "model.safetensors")


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def edited(name, folder, tensors=None, settings=None, **fields):
    """A copy. `tensors` and `settings` map names, or paths with slashes, to new values, and None deletes one."""
    shutil.copytree(DATA / name, folder, dirs_exist_ok=True)
    found, config = tensors_of(name), json.loads((folder / "config.json").read_text()) | fields
    for key, value in (tensors or {}).items():
        if value is None:
            found = {other: x for other, x in found.items() if other != key and not other.startswith(f"{key}.")}
        else:
            found[key] = (value(found[key]) if callable(value) else value).contiguous()
    for path, value in (settings or {}).items():
        holder, (*parents, last) = config["quantization_config"], path.split("/")
        for parent in parents:
            holder = holder[parent]
        holder[last] = value
    save_file(found, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def published_rows(model, module):
    """The elements and the FP32 values that the model holds for a module of the checkpoint."""
    module = module.replace("block_sparse_moe", "mlp")
    if not (match := re.fullmatch(r"(.+)\.(\d+)\.(\w+)", module)):
        weight = weights.operand(model.get_submodule(module), "weight")
        return weight.data, weight.dequantize()
    is_down, expert = match[3] in ("down_proj", "w2"), int(match[2])
    weight = weights.operand(model.get_submodule(match[1]), "down_proj" if is_down else "gate_up_proj")
    own = None if weight.global_scale is None else weight.global_scale[expert]
    weight = sb.Quantized(weight.data[expert], weight.scale[expert], weight.format, global_scale=own)
    return (x if is_down else x.chunk(2)[match[3] in ("up_proj", "w3")] for x in (weight.data, weight.dequantize()))


@pytest.mark.parametrize("name", FORMATS)
def test_the_model_holds_the_elements_and_the_values_that_the_tool_does(name):
    model, tensors = hf.load(DATA / name), tensors_of(name)
    expected = load_file(DATA / name / "expected.safetensors")
    for module in [key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")]:
        data, values = published_rows(model, module)
        stored = tensors.get(f"{module}.weight_packed", tensors.get(f"{module}.weight"))
        assert torch.equal(data.view(torch.uint8), stored.view(torch.uint8))
        limit = 4e-3 if f"{module}.weight_packed" in tensors else 1e-6  # compressed-tensors rounds NVFP4 to BF16
        assert distance(values.double() @ torch.arange(values.shape[1]).double().cos(), expected[module]) < limit

    layer = model.model.layers[0]
    mlp = (layer.mlp.experts, "gate_up_proj") if hasattr(layer.mlp, "experts") else (layer.mlp.up_proj, "weight")
    matrices = weights.matrix(layer.self_attn.q_proj, "weight"), weights.matrix(*mlp)
    assert tuple((getattr(each.weight, "format", None), each.input_format) for each in matrices) == FORMATS[name]
    assert hf.model_kernels(load_without_weights(DATA / name, "bfloat16")) == hf.model_kernels(model)


@pytest.mark.parametrize("name", FORMATS)
def test_logits_are_near_the_16_bit_models_and_invariant(name, device):
    model, expected = hf.load(DATA / name).to(device), load_file(DATA / name / "expected.safetensors")
    ids = expected["ids"].to(device)
    alone, error = model(ids).logits, 0.2 if "nvfp4" in str(FORMATS[name]) else 0.09
    assert distance(alone, expected["original"]) < error
    if "simulated" in expected:  # which rounds the same weights, but in NVFP4 the activations too
        assert distance(alone, expected["simulated"]) < distance(expected["original"], expected["simulated"])

    batch = torch.cat([ids.flip(1), ids])
    assert_same_bits(model(batch).logits[1:], alone)
    drawn = hf.generate(model, batch, seeds=[1, 2], max_new_tokens=3, stop_tokens=())
    assert_same_bits(hf.score(model, torch.cat([ids, drawn.tokens[1:]], 1))[0, -3:], drawn.logprobs[1])
    has_fp8_inputs = any(inputs for _, inputs in FORMATS[name])
    assert distance(alone, hf.unpatch(model)(ids).logits) < (0.07 if has_fp8_inputs else 0.015)


@pytest.mark.parametrize("name", ["ct_fp8_tensor", "modelopt_fp8_tensor"])
def test_static_scales_are_used_and_shared(name, device):
    model, tensors = hf.load(DATA / name).to(device), tensors_of(name)
    attention, scale = copy.deepcopy(model).model.layers[0].self_attn, tensors[f"{Q}.input_scale"].item()
    q, k, v = (weights.matrix(getattr(attention, f"{each}_proj"), "weight") for each in "qkv")
    assert q.shares_input(k)
    assert q.shares_input(v)
    assert not q.shares_input(weights.matrix(attention.o_proj, "weight"))
    x = torch.linspace(-900 * scale, 900 * scale, 64, device=device).view(2, 32).bfloat16()  # half of them saturate
    assert_same_bits(attention.q_proj(x), sb.gemm(sb.quantize(x, "fp8_tensor", scale=scale), q.weight))

    for matrix, pattern in ("gate_up_proj", "gate_proj|up_proj|w1|w3"), ("down_proj", "down_proj|w2"):
        scales = [x.item() for key, x in tensors.items() if re.search(rf"\d\.({pattern})\.input_scale", key)]
        assert weights.matrix(model.get_submodule(EXPERTS), matrix).input_scale == max(scales)


def test_a_dynamic_scale_for_the_tensor_becomes_one_for_each_token(tmp_path):
    changes = {"config_groups/group_0/input_activations/strategy": "tensor"}
    folder = edited("ct_fp8_channel", tmp_path, settings=changes)
    assert_same_bits(logits(hf.load(folder)), logits(hf.load(DATA / "ct_fp8_channel")))


def test_weight_only_fp8_keeps_16_bit_activations(tmp_path):
    model = hf.load(edited("ct_fp8_channel", tmp_path, settings={"config_groups/group_0/input_activations": None}))
    assert distance(logits(model), logits(hf.unpatch(model))) < 0.015


@pytest.mark.parametrize("name", ["modelopt_fp8_tensor", "modelopt_nvfp4", "modelopt_mixed"])
def test_either_of_modelopts_configs_will_do(name, tmp_path):
    expected = hf.load(DATA / name)
    folder = edited(name, tmp_path / "file", quantization_config=None)
    assert_same_bits(logits(hf.load(tmp_path, subfolder="file")), logits(expected))
    assert hf.model_kernels(load_without_weights(folder, "bfloat16")) == hf.model_kernels(expected)
    folder = edited(name, tmp_path / "field", settings={"quant_method": None})  # as older versions leave it
    (folder / "hf_quant_config.json").unlink()
    assert_same_bits(logits(hf.load(folder)), logits(expected))


@pytest.mark.parametrize(
    ("scale", "input_scale"), [("weight_scale", "input_scale"), ("weight_scale_inv", "activation_scale")]
)
def test_transformers_fp8_method_may_be_static_and_per_tensor(scale, input_scale, tmp_path):
    settings = {"quant_method": "fp8", "activation_scheme": "static", "kv_cache_scheme": "static"}
    folder = edited("ct_fp8_tensor", tmp_path, quantization_config=settings)
    tensors = tensors_of("ct_fp8_tensor").items()
    renamed = {key.replace("weight_scale", scale).replace("input_scale", input_scale): x for key, x in tensors}
    save_file(renamed, folder / "model.safetensors")
    assert_same_bits(logits(hf.load(folder)), logits(hf.load(DATA / "ct_fp8_tensor")))


@pytest.mark.parametrize(("width", "format"), [(256, "fp8_128x128"), (160, "fp8_1x128")])
def test_experts_in_blocks_keep_their_values_at_any_width(width, format, tmp_path):
    """Such a checkpoint is too large to keep, so this borrows a dense one's config. One layer is exempt."""
    stock, values = make("qwen3_moe", moe_intermediate_size=width, num_experts_per_tok=5), {}

    def convert(name, tensor):
        if "layers.0.mlp.experts" in name:
            matrix = sb.quantize(tensor, "fp8_128x128")
            values[name.removesuffix(".weight")] = matrix.dequantize()
            return {name: matrix.data, f"{name}_scale": matrix.scale}

    ignore = ["lm_head", "re:.*self_attn", r"re:model\.layers\.1\."]
    publish(stock, tmp_path, settings_of(DATA / "ct_fp8_block") | {"ignore": ignore}, convert)
    model = hf.load(tmp_path)
    assert [weights.format_of(layer.mlp.experts) for layer in model.model.layers] == [format, None]
    for module, expected in values.items():
        assert torch.equal(list(published_rows(model, module))[1], expected)
    assert distance(logits(model), logits(stock)) < 0.1
    assert hf.model_kernels(load_without_weights(tmp_path, "bfloat16")) == hf.model_kernels(model)


def test_a_module_without_scales_stays_in_16_bits_though_it_is_not_exempt(tmp_path):
    folder = edited("modelopt_nvfp4", tmp_path, settings={"ignore": []})
    assert_same_bits(logits(hf.load(folder)), logits(hf.load(DATA / "modelopt_nvfp4")))


def test_a_checkpoint_loads_in_fp16_and_with_a_tied_head(tmp_path):
    folder = edited("modelopt_fp8_tensor", tmp_path, {"lm_head": None}, tie_word_embeddings=True)
    model = hf.load(folder, dtype=torch.float16)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.model.layers[0].mlp.gate.weight.dtype == logits(model).dtype == torch.float16
    assert distance(logits(model), logits(hf.patch(load_generator(str(folder), stock=True)))) < 0.07


@pytest.mark.parametrize("name", ["ct_fp8_tensor", "ct_mixed", "modelopt_nvfp4", "fp8", "mxfp4", "mixtral"])
def test_a_stream_of_tensors_gives_the_same_bits_without_transformers_loader(name, tmp_path):
    folder = DATA / name if name in FORMATS else tmp_path
    if name == "mixtral":
        make(name).save_pretrained(folder)
    elif name not in FORMATS:
        publish_fp8(make("qwen3_moe"), folder) if name == "fp8" else publish_mxfp4(make("gpt_oss"), folder)
    config, tensors = AutoConfig.from_pretrained(folder), load_file(folder / "model.safetensors")
    quantization = Quantization.of(getattr(config, "quantization_config", None))
    model = nn.Model(config, dict(published.read(quantization, reversed(tensors.items()))))
    hidden = model.hidden_states(IDS, nn.Batch(torch.arange(8)[None]))
    assert_same_bits(model.logits(hidden), logits(hf.load(folder)))


def test_the_text_model_is_taken_from_a_sharded_qwen3_5_checkpoint(tmp_path):
    text = make("qwen3_5_text")
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
    whole = Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=text.config.to_dict(), vision_config=tower))
    whole.model.language_model, whole.lm_head = text.model, text.lm_head

    def convert(name, tensor):
        if re.search(r"language_model.*(_proj|_qkv|_z)\.weight", name):
            matrix = sb.quantize(tensor, "nvfp4")
            return {name: matrix.data, f"{name}_scale": matrix.scale, f"{name}_scale_2": matrix.global_scale}

    ignore = ["lm_head", "model.visual*", "model.language_model.*.in_proj_[ab]"]
    settings = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "ignore": ignore}
    tensors = publish(whole, tmp_path, settings, convert)
    shards = {name: f"{i % 2}.safetensors" for i, name in enumerate(tensors)}  # which part a weight from its scales
    for shard in set(shards.values()):
        save_file({name: x for name, x in tensors.items() if shards[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    assert_same_bits(logits(hf.load(tmp_path)), logits(hf.patch(text, quantize="nvfp4")))
    assert hf.model_kernels(load_without_weights(tmp_path, "bfloat16")) == hf.model_kernels(text)


@pytest.mark.parametrize("name", ["ct_fp8_tensor", "ct_nvfp4"])
def test_the_weights_are_sealed_and_travel_with_their_scales(name, device, tmp_path):
    model = hf.load(DATA / name)
    expected, experts = logits(model), model.get_submodule(EXPERTS)
    for key in weights.sealed_keys(experts):
        with pytest.raises(ValueError, match="writing to a quantized weight"):
            getattr(experts, key).data.zero_()
    with pytest.raises(ValueError, match="casting a quantized weight"):
        model.half()
    with pytest.raises(ValueError, match="no loader would apply the scales"):
        model.save_pretrained(tmp_path)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.to(device).cpu():
        assert_same_bits(logits(twin), expected)

    hf.unpatch(model).save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert_same_bits(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("name", ["ct_fp8_tensor", "ct_nvfp4"])
@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_takes_quantized_and_16_bit_weights(name, assign, tmp_path):
    rescaled = {key: lambda x: 1.3 * x for key in tensors_of(name) if key.endswith(("input_scale", "global_scale"))}
    model, other = hf.load(DATA / name), hf.load(edited(name, tmp_path, rescaled))
    layout, before = {key: x.shape for key, x in model.state_dict().items()}, logits(model)
    model.load_state_dict(other.state_dict(), assign=assign)
    assert not torch.equal(logits(model), before)
    assert_same_bits(logits(model), logits(other))

    model.load_state_dict(hf.unpatch(hf.load(DATA / name)).state_dict(), assign=assign)
    assert {key: x.shape for key, x in model.state_dict().items()} == layout
    assert distance(logits(model), before) < 0.1


def test_load_state_dict_refuses_a_bad_or_missing_input_scale():
    model, key = hf.load(DATA / "ct_fp8_tensor"), f"{Q}.weight_input_scale"
    with pytest.raises(RuntimeError, match=f"{key} must be positive"):
        model.load_state_dict(model.state_dict() | {key: torch.zeros(())})
    with pytest.raises(RuntimeError, match=f"comes without {key}"):
        model.load_state_dict({name: x for name, x in model.state_dict().items() if name != key}, strict=False)


@pytest.mark.parametrize("name", ["modelopt_mixed", "ct_mixed"])
def test_lora_runs_on_top(name):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=8, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model, stock = hf.load(DATA / name), hf.unpatch(hf.load(DATA / name))
    before, wrappers = logits(model), []
    for each in model, stock:
        torch.manual_seed(0)
        wrappers.append(peft.get_peft_model(each, settings).eval())
    ours, theirs = map(logits, wrappers)
    assert distance(ours, theirs) < 0.1 < distance(ours, before)
    assert_same_bits(wrappers[0](torch.cat([IDS.flip(1), IDS])).logits[1:], ours)


def test_patch_refuses_a_model_whose_scales_from_pretrained_dropped():
    model = make("llama")
    model.config.quantization_config = settings_of(DATA / "modelopt_fp8_tensor")
    with pytest.raises(ValueError, match=r"modelopt checkpoint; use samebits\.hf\.load"):
        hf.patch(model)


GROUP, ONE = "config_groups/group_0", torch.ones(())


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("ct_fp8_tensor", {f"{GROUP}/weights/type": "int"}, "group_0 has the weights .*'int'"),
        ("ct_fp8_tensor", {f"{GROUP}/weights/symmetric": False}, "group_0 has the weights .*'symmetric': False"),
        ("ct_fp8_tensor", {f"{GROUP}/weights": None}, "group_0 has the weights None"),
        ("ct_fp8_tensor", {f"{GROUP}/input_activations/strategy": "token"}, "has the input_activations .*'token'"),
        ("ct_fp8_tensor", {f"{GROUP}/output_activations": {"num_bits": 8}}, "group_0 has output_activations"),
        ("ct_fp8_tensor", {f"{GROUP}/format": "dense"}, "group_0 has the format 'dense'"),
        ("ct_fp8_tensor", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "with a sparsity_config"),
        ("ct_fp8_tensor", {"transform_config": {"config_groups": {}}}, "with a transform_config"),
        ("ct_fp8_tensor", {"ignore": ["re:("]}, "quantization_config is malformed"),
        ("ct_fp8_tensor", {GROUP: ["Linear"]}, "quantization_config is malformed"),
        ("ct_fp8_tensor", {"ignore": ["re:.*q_proj"]}, f"{Q}.weight is torch.float8_e4m3fn, and the config has no"),
        ("ct_fp8_tensor", {"ignore": [f"{EXPERTS}.1.up_proj"]}, f"{EXPERTS}.1.up_proj.weight is torch.float8"),
        ("ct_fp8_tensor", {"kv_cache_scheme": None}, "would not use: .*self_attn.k_scale"),
        ("ct_fp8_tensor", {f"{GROUP}/input_activations/dynamic": True}, "would not use: .*input_scale"),
        ("ct_fp8_block", {f"{GROUP}/weights/block_structure": [64, 64]}, r"has the weights .*\[64, 64\]"),
        ("ct_nvfp4", {f"{GROUP}/weights/group_size": 32}, "has the weights .*32"),
        ("ct_nvfp4", {f"{GROUP}/input_activations/num_bits": 8}, "has the input_activations .*8"),
        ("modelopt_nvfp4", {"quant_algo": "NVFP4_AWQ"}, "quant_algo NVFP4_AWQ"),
        ("modelopt_nvfp4", {"group_size": 32}, "group_size of 32 for NVFP4"),
        ("modelopt_mixed", {"ignore": ["*.self_attn.q*"]}, f"{Q}.weight is torch.float8_e4m3fn"),
        ("modelopt_mixed", {f"quantized_layers/{Q}/quant_algo": "W4A16_AWQ"}, f"quant_algo W4A16_AWQ in {Q}"),
        ("modelopt_fp8_tensor", {"kv_cache_scheme": None}, "would not use: .*k_proj.k_scale"),
    ],
)
def test_another_scheme_is_refused_by_name(name, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        hf.load(edited(name, tmp_path, settings=settings))


def quantized(module, rows):
    elements = torch.ones(rows, 32).to(torch.float8_e4m3fn)
    return {f"{module}.weight": elements, f"{module}.weight_scale": ONE.clone(), f"{module}.input_scale": ONE.clone()}


def in_16_bits(module):
    return {module: None, f"{module}.weight": torch.ones(48, 32)}


@pytest.mark.parametrize(
    ("name", "tensors", "message"),
    [
        ("ct_fp8_tensor", {Q: None}, f"lacks {Q}.weight"),
        ("ct_fp8_tensor", {f"{Q}.weight": None}, f"lacks {Q}.weight$"),
        ("ct_fp8_tensor", {f"{Q}.weight_scale": None}, f"lacks {Q}.weight_scale"),
        ("ct_fp8_tensor", {f"{Q}.input_scale": None}, f"lacks {Q}.input_scale"),
        ("ct_fp8_tensor", {f"{Q}.input_scale": lambda x: 0 * x}, f"{Q}.input_scale is 0.0"),
        ("ct_fp8_tensor", {f"{Q}.input_scale": torch.ones(2)}, rf"{Q}.input_scale is .* shape \[2\]"),
        ("ct_fp8_tensor", {f"{Q}.weight_scale": torch.ones(64, 1)}, rf"{Q}.weight_scale is .* shape \[64, 1\]"),
        ("ct_fp8_tensor", {f"{Q}.weight": lambda x: x.bfloat16()}, f"{Q}.weight has scales and is torch.bfloat16"),
        ("ct_fp8_tensor", {f"{Q}.weight": lambda x: x[1:]}, rf"{Q}.weight of shape \[63, 32\]"),
        ("ct_fp8_tensor", {f"{Q}.weight": lambda x: x[0]}, rf"{Q}.weight has shape \[32\]"),
        ("ct_fp8_tensor", {f"{Q}.weight_zero_point": ONE}, f"would not use: {Q}.weight_zero_point"),
        ("ct_fp8_tensor", {f"{Q}.bias": torch.ones(64)}, f"would not use: {Q}.bias"),
        ("ct_fp8_tensor", {f"{Q}.rotation.weight": ONE}, f"would not use: {Q}.rotation.weight"),
        ("ct_fp8_tensor", {f"{LAYER}.self_attn.q_scale": ONE}, "would not use: .*self_attn.q_scale"),
        ("ct_fp8_tensor", quantized(f"{LAYER}.mlp.gate", 3), "mlp.gate.weight is torch.float8_e4m3fn"),
        ("ct_fp8_tensor", quantized("model.embed_tokens", 32), "would not use: .*embed_tokens.weight_scale"),
        ("ct_fp8_tensor", quantized(Q.replace("0", "1"), 64), "would not use: model.layers.1.self_attn.q_proj"),
        ("ct_fp8_tensor", quantized(Q.replace("model", "model.language_model"), 64), "has both .*q_proj.weight"),
        ("ct_fp8_tensor", quantized(f"{EXPERTS}.0.w1", 48), f"has {EXPERTS}.0.w1 beside"),
        ("ct_fp8_tensor", {f"{EXPERTS}.down_proj": torch.ones(3, 32, 48)}, f"has both {EXPERTS}.down_proj and"),
        ("ct_fp8_tensor", {f"{EXPERTS}.down_proj_weight_scale": ONE}, "holds all experts"),
        ("ct_fp8_tensor", in_16_bits(f"{EXPERTS}.1.up_proj"), f"{EXPERTS}.1.up_proj and .* differ in their schemes"),
        ("ct_fp8_tensor", {f"{EXPERTS}.1": None}, f"lacks {EXPERTS}.1.gate_proj.weight"),
        ("ct_fp8_tensor", {f"{EXPERTS}.2": None}, rf"{EXPERTS}.gate_up_proj of shape \[2,"),
        ("ct_fp8_tensor", {f"{EXPERTS}.1.up_proj.bias": torch.ones(48)}, f"would not use: {EXPERTS}.1.up_proj.bias"),
        ("ct_mixed", {f"{Q}.bias": None}, f"lacks {Q}.bias"),
        ("ct_nvfp4", {f"{Q}.input_global_scale": None}, f"lacks {Q}.input_global_scale"),
        ("ct_nvfp4", {f"{Q}.weight_global_scale": lambda x: x / 0}, f"{Q}.weight_global_scale is inf"),
        ("ct_nvfp4", {f"{Q}.weight_scale": lambda x: x.float()}, f"{Q}.weight_scale is torch.float32"),
        ("modelopt_nvfp4", {f"{EXPERTS}.1.up_proj.weight_scale_2": ONE}, f"{EXPERTS}.1.up_proj.weight_scale_2 differ"),
        ("modelopt_mixed", {f"{Q}.pre_quant_scale": torch.ones(32)}, f"would not use: {Q}.pre_quant_scale"),
        ("modelopt_fp8_tensor", {f"{LAYER}.block_sparse_moe.experts.2.w3": None}, "lacks .*moe.experts.2.w3.weight"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_its_tensors_name(name, tensors, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        hf.load(edited(name, tmp_path, tensors))


def test_a_quantized_router_or_tied_head_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"would not use: .*mlp\.gate\.weight_scale"):
        hf.load(edited("ct_fp8_tensor", tmp_path, quantized(f"{LAYER}.mlp.gate", 3), {"ignore": []}))
    with pytest.raises(ValueError, match=r"would not use: lm_head\.weight_scale"):
        hf.load(edited("ct_mixed", tmp_path, tie_word_embeddings=True))


def test_a_damaged_hf_quant_config_is_named(tmp_path):
    (edited("modelopt_nvfp4", tmp_path, quantization_config=None) / "hf_quant_config.json").write_text("{")
    with pytest.raises(ValueError, match=r"can't read .*hf_quant_config\.json"):
        hf.load(tmp_path)
