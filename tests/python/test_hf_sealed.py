"""Quantized weights stay with their scales, by every route that could cast, overwrite or save them."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import PreTrainedModel

from hf_support import assert_same_bits, make, publish_fp8, publish_mxfp4
from samebits import hf

IDS = torch.arange(1, 9)[None]
KINDS = {
    "fp8_128x128": "qwen3_next",
    "fp8_tensor": "llama",
    "nvfp4": "gpt_oss",
    "FP8 checkpoint": "qwen3_moe",
    "MXFP4 checkpoint": "gpt_oss",
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def quantized(kind, stock, folder):
    if "checkpoint" not in kind:
        return hf.patch(stock, quantize=kind)
    (publish_fp8 if kind == "FP8 checkpoint" else publish_mxfp4)(stock, folder)
    return hf.load(folder)


@pytest.fixture
def model(kind, tmp_path):
    return quantized(kind, make(KINDS[kind]), tmp_path / "first")


def logits(model):
    return model(IDS.to(model.device)).logits


def a_matrix(model):
    """A quantized module, its path, and the name of a matrix in it."""
    key = next(key for key in model.state_dict() if key.endswith("_scale_inv"))
    path, _, name = key.removesuffix("_scale_inv").rpartition(".")
    return model.get_submodule(path), path, name


def other_weights(kind):
    model = make(KINDS[kind])
    for weight in model.parameters():
        weight.copy_(1.5 * weight.flip(-1))
    return model


def assert_refused(model, routes, message, error=ValueError):
    before, types = logits(model), [x.dtype for x in (*model.parameters(), *model.buffers())]
    for route in routes:
        with pytest.raises(error, match=message):
            route()
    assert [x.dtype for x in (*model.parameters(), *model.buffers())] == types
    assert_same_bits(logits(model), before)


def test_casts_are_refused(model, kind):
    module, _, name = a_matrix(model)
    routes = [
        lambda: model.type(torch.bfloat16),
        lambda: model.model.layers.type(torch.float16),
        lambda: module._apply(lambda x: x.bfloat16()),
        lambda: getattr(module, name).float(),
        lambda: torch.empty(getattr(module, name).shape).copy_(getattr(module, name)),
    ]
    if kind != "MXFP4 checkpoint":  # whose bytes these leave alone
        routes += [lambda: model.to("cpu", torch.bfloat16), model.half, model.float, model.model.layers[0].half]
    assert_refused(model, routes, "casting a quantized weight|not supported for quantized")


def test_writes_are_refused(model):
    module, path, name = a_matrix(model)
    for key in name, f"{name}_scale_inv":
        assert_writes_are_refused(model, module, path, key)


def assert_writes_are_refused(model, module, path, key):
    weight = getattr(module, key)
    values = torch.ones(weight.shape, dtype=torch.bfloat16)
    routes = [
        lambda: weight.copy_(values),
        lambda: weight.data.copy_(values),
        lambda: weight.detach().view(-1)[:1].zero_(),
        lambda: model.state_dict()[f"{path}.{key}"].copy_(values),
        lambda: torch._foreach_copy_([weight], [values]),
        lambda: torch.add(values, values, out=weight),
        lambda: setattr(weight, "data", values),
        lambda: setattr(module, key, nn.Parameter(values)),
        lambda: module.register_parameter(key, nn.Parameter(values)),
        lambda: delattr(module, key),
        lambda: torch.func.functional_call(model, {f"{path}.{key}": weight.clone()}, IDS),
    ]
    assert_refused(model, routes, "writing to a quantized weight")


def test_a_weight_that_was_swapped_past_the_module_is_refused(model):
    module, _, name = a_matrix(model)
    module._parameters[name] = getattr(a_matrix(copy.deepcopy(model))[0], name)
    for route in logits, copy.deepcopy, nn.Module.state_dict, nn.Module.cpu, hf.unpatch:
        with pytest.raises(ValueError, match=f"{name}.* was replaced"):
            route(model)


@pytest.mark.parametrize(("assign", "strict"), [(False, True), (True, False)])
def test_load_state_dict_quantizes_16_bit_weights(model, kind, assign, strict, device, tmp_path):
    source = other_weights(kind)
    state = {key: tensor.to(device, copy=True) for key, tensor in source.state_dict().items()}
    result = model.to(device).load_state_dict(state, strict=strict, assign=assign)
    assert result == ([], [])
    assert_same_bits(logits(model), logits(quantized(kind, source, tmp_path / "second").to(device)))


def test_a_layer_or_a_wrapper_loads_16_bit_weights_too(kind, model, tmp_path):
    source, twin = other_weights(kind), copy.deepcopy(model)
    nn.Sequential(model).load_state_dict(nn.Sequential(source).state_dict())
    for ours, theirs in zip(
        [*twin.model.children(), twin.lm_head], [*source.model.children(), source.lm_head], strict=True
    ):
        ours.load_state_dict(theirs.state_dict())
    expected = logits(quantized(kind, source, tmp_path / "second"))
    assert_same_bits(logits(model), expected)
    assert_same_bits(logits(twin), expected)


def test_a_state_dict_keeps_its_scales_through_a_file(model, kind, tmp_path):
    source = quantized(kind, other_weights(kind), tmp_path / "second")
    state = source.state_dict()
    torch.save(state, tmp_path / "state.pt")
    save_file({key: x.clone() if key == "lm_head.weight" else x for key, x in state.items()}, tmp_path / "state")
    for loaded, assign in (
        (state, True),
        (torch.load(tmp_path / "state.pt"), False),
        (load_file(tmp_path / "state"), True),
    ):
        twin = copy.deepcopy(model)
        twin.load_state_dict(loaded, assign=assign)
        assert_same_bits(logits(twin), logits(source))


def test_a_stock_model_does_not_take_elements_for_values():
    state = hf.patch(make("llama"), quantize="fp8_row").state_dict()
    with pytest.raises(RuntimeError, match="casting a quantized weight"):
        make("llama").load_state_dict(state, strict=False)


def test_a_failing_load_changes_nothing(model, kind):
    _, path, name = a_matrix(model)
    key, scale = f"{path}.{name}", f"{path}.{name}_scale_inv"
    good, own = other_weights(kind).state_dict(), model.state_dict()
    for state, strict, message in [
        ({k: x for k, x in good.items() if k != key}, True, f"Missing.*{key}"),
        (good | {"extra": good[key]}, True, "Unexpected.*extra"),
        (good | {"lm_head.weight": good["lm_head.weight"][1:]}, False, "lm_head.weight has shape"),
        (good | {key: good[key][1:]}, False, f"{key} has shape"),
        (good | {key: own[key]}, False, f"comes without {scale}"),
        (good | {scale: own[scale]}, False, f"must come without {scale}"),
        ({scale: own[scale]}, False, f"comes without {key}"),
        (good | {"lm_head.weight": good["lm_head.weight"].to(torch.float8_e4m3fn)}, False, "lm_head.weight is"),
    ]:
        assert_refused(model, [lambda: model.load_state_dict(state, strict)], message, RuntimeError)  # noqa: B023


def test_copies_and_moves_keep_the_bits_and_the_seal(model, device):
    expected = logits(model)
    with torch.inference_mode():
        assert model.state_dict()
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.to(device).cpu():
        assert_same_bits(logits(twin), expected)
        module, _, name = a_matrix(twin)
        with pytest.raises(ValueError, match="writing"):
            getattr(module, name).data.zero_()
    assert {type(weight) for weight in hf.unpatch(model).parameters()} == {nn.Parameter}


@pytest.mark.parametrize("kind", ["fp8_128x128", "MXFP4 checkpoint"])
def test_saving_is_refused_by_every_route(model, tmp_path):
    for saved in model, model.model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        for save in type(saved).save_pretrained, PreTrainedModel.save_pretrained:
            with pytest.raises(ValueError, match="no loader would apply the scales"):
                save(saved, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("kind", ["FP8 checkpoint"])
def test_fp8_modules_that_were_cast_while_unpatched_are_refused(model):
    with pytest.raises(ValueError, match=r"cast to torch\.bfloat16 without their scales"):
        hf.patch(hf.unpatch(model).to(torch.bfloat16))
