"""One rank's weights under the ways in which trainers send new ones. No engine is started."""

import pytest
import torch
from safetensors.torch import load_file

from hf_support import FP8, make, publish_fp8
from samebits.nn.schemes import Quantization
from samebits.vllm.model import _describe
from samebits.vllm.weights import Store

Q, NORMS = "model.layers.0.self_attn.q_proj.weight", ["model.norm.weight", "model.layers.0.input_layernorm.weight"]


def store_for(model, settings=None, rows=None):
    _, layout = _describe(model.config, model.dtype, None)
    return Store(layout, Quantization.of(settings), rows or {}, "cpu")


def arrays_equal(first, second):
    if torch.is_tensor(first):
        return torch.equal(first, second)
    return torch.equal(first.weight.dequantize(), second.weight.dequantize())


def test_a_generator_may_reuse_its_buffer():
    model, buffer = make("llama"), torch.empty(64)
    store = store_for(model)
    store.load(model.state_dict().items())
    store.load((name, buffer.fill_(i)) for i, name in enumerate(NORMS))
    assert [float(store.entries[name][0]) for name in NORMS] == [0, 1]


@pytest.mark.parametrize("order", [1, -1])
def test_a_tied_head_must_equal_the_embedding_in_any_call(order):
    model, names = make("llama"), ["model.embed_tokens.weight", "lm_head.weight"][::order]
    store = store_for(model)
    store.load(model.state_dict().items())
    for value, name in zip((1.0, 1.0, 2.0), names * 2, strict=False):
        store.load([(name, torch.full((97, 64), value))])
    with pytest.raises(ValueError, match="differs from the embedding"):
        store.load([(names[1], torch.full((97, 64), 3.0))])
    assert (store.entries["lm_head.weight"] == 2).all()


def test_a_quantized_checkpoint_after_dummy_weights_and_then_16_bits_on_a_cut_block(tmp_path):
    model = make("qwen3_moe", head_dim=96)
    publish_fp8(model, tmp_path)
    tensors, rows = load_file(tmp_path / "model.safetensors"), {Q: list(range(96, 192))}
    fresh, updated = (store_for(model, FP8 | {"modules_to_not_convert": ["lm_head", "mlp.gate"]}, rows) for _ in "ab")
    fresh.load(tensors.items())
    updated.fill(torch.Generator().manual_seed(0))
    for pairs in iter(tensors.items()), reversed(tensors.items()), iter(model.state_dict().items()):
        updated.load(pairs)
        updated.check_whole()
        assert all(arrays_equal(updated.entries[name], entry) for name, entry in fresh.entries.items())


def test_a_layer_that_some_checkpoints_of_the_family_skip_is_loaded_where_it_is_real():
    model = make("glm4_moe", num_hidden_layers=47, first_k_dense_replace=46)
    store = store_for(model)
    store.load([*model.state_dict().items(), ("model.layers.92.enorm.weight", torch.ones(64))])
    assert store.entries.keys() == model.state_dict().keys()
