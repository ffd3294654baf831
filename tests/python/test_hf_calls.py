"""Arguments, caches and packed rows that a patched model can't honour, and releases of transformers not yet written."""

import copy
import functools
import gc
import inspect
import itertools
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from transformers import AttentionMaskInterface, Cache, DynamicCache, DynamicLayer

from hf_support import assert_same_bits, batch, make
from samebits import hf
from samebits.hf.decoding import Decoder

pytestmark = pytest.mark.filterwarnings("ignore::samebits.hf.PartialPatchWarning", "ignore:`past_key_values`")

IDS = torch.arange(1, 17)[None]
RESTARTING = torch.tensor([[*range(9), *range(7)]])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def in_chunks(model, ids=IDS, cuts=(0, 9, 10, 16)):
    cache = DynamicCache(config=model.config)
    parts = [model(ids[:, begin:end], past_key_values=cache).logits for begin, end in itertools.pairwise(cuts)]
    assert cache.get_seq_length() == cuts[-1]
    return torch.cat(parts, 1)


def mixers(model):
    return [getattr(layer, "linear_attn", None) or layer.self_attn for layer in model.model.layers]


def intercept(modules, change):
    """Changes the keywords with which transformers calls these modules."""
    for module in modules:
        module.register_forward_pre_hook(lambda _, args, kwargs: (args, change(kwargs)), with_kwargs=True)


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "qwen3_5_text"])
def test_a_cache_without_mask_or_positions_counts_its_tokens(family, device):
    model, ids = hf.patch(make(family, device)), IDS.to(device)
    assert_same_bits(in_chunks(model, ids), model(ids).logits)


def with_stock_layers(family, device="cpu"):
    """Dynamic RoPE stays on PyTorch, and with it transformers' own layers."""
    return hf.patch(make(family, device, rope_parameters={"rope_type": "dynamic", "factor": 2.0}), strict=False)


def test_a_stock_layer_may_hand_our_mixer_its_cache_under_any_name(device):
    model, ids = with_stock_layers("qwen3_next", device), IDS.to(device)
    expected = in_chunks(model, ids)
    intercept(
        mixers(model)[:1], lambda given: {"memory" if isinstance(x, Cache) else key: x for key, x in given.items()}
    )
    assert_same_bits(in_chunks(model, ids), expected)
    assert torch.dist(expected, model(ids).logits) < 0.02 * expected.norm()


def test_a_model_whose_cache_has_a_new_name_generates_the_same(monkeypatch):
    def rename(cls):
        stock, signature = cls.forward, inspect.signature(cls.forward)
        old = next(name for name in ("cache", "past_key_values") if name in signature.parameters)

        def forward(self, *args, memory=None, **kwargs):
            if memory is not None:
                kwargs[old] = memory
            return stock(self, *args, **kwargs)

        renamed = [x.replace(name="memory") if x.name == old else x for x in signature.parameters.values()]
        forward.__signature__ = signature.replace(parameters=renamed)
        monkeypatch.setattr(cls, "forward", forward)

    expected = hf.generate(hf.patch(make("llama")), IDS, seeds=0, max_new_tokens=5)
    model = make("llama")
    rename(type(model))
    rename(type(model.model))
    hf.patch(model)
    assert_same_bits(hf.generate(model, IDS, seeds=0, max_new_tokens=5).logprobs, expected.logprobs)
    assert_same_bits(in_chunks(model), model(IDS).logits)


@pytest.mark.parametrize("value", [0.5, False, "fast", torch.ones(1)], ids=repr)
@pytest.mark.parametrize("family", ["llama", "qwen3_next", "gemma"])
def test_a_new_argument_to_a_layer_is_refused_by_name(family, value):
    model = hf.patch(make(family), strict=False)
    intercept(mixers(model)[:1], lambda given: given | {"novelty": value})
    with pytest.raises(ValueError, match="'novelty'"):
        model(IDS)


def test_a_new_argument_to_the_mask_is_refused_by_name(monkeypatch):
    model, masks = hf.patch(make("gemma"), strict=False), AttentionMaskInterface._global_mapping
    monkeypatch.setitem(masks, "samebits", functools.partial(masks["samebits"], prefix_length=3))
    with pytest.raises(ValueError, match="'prefix_length'"):
        model(IDS)


def test_a_cache_that_misses_a_stock_layer_is_refused():
    model = with_stock_layers("qwen3_next")
    intercept(mixers(model)[1:], lambda given: {key: x for key, x in given.items() if not isinstance(x, Cache)})
    with pytest.raises(ValueError, match="did not reach layer 1"):
        in_chunks(model)


def plant(monkeypatch, module, forward):
    monkeypatch.setattr(type(module), "forward", forward(type(module).forward))


def test_a_setting_that_a_stock_layer_has_gained_is_refused_by_name(monkeypatch):
    def clipping(stock):
        def forward(self, hidden_states, *args, **kwargs):
            if self.clip_input:
                hidden_states = hidden_states.clamp(-self.clip_input, self.clip_input)
            return stock(self, hidden_states, *args, **kwargs)

        return forward

    model = make("llama")
    plant(monkeypatch, model.model.norm, clipping)
    monkeypatch.setattr(type(model.model.norm), "clip_input", None, raising=False)
    hf.unpatch(hf.patch(model))
    model.model.norm.clip_input = 1000.0  # which no trial would notice
    with pytest.raises(ValueError, match="LlamaRMSNorm with clip_input=1000"):
        hf.patch(model)
    with pytest.raises(ValueError, match="uses 'clip_input'"):
        hf.patch(make("llama", clip_input=1000.0))


def test_a_head_that_has_gained_a_scale_is_refused_by_name(monkeypatch):
    def scaling(stock):
        def forward(self, *args, **kwargs):
            result = stock(self, *args, **kwargs)
            result.logits *= self.config.logit_scale
            return result

        return forward

    model = make("llama", logit_scale=0.5)
    plant(monkeypatch, model, scaling)
    with pytest.raises(ValueError, match="'logit_scale'"):
        hf.patch(model)


def test_an_argument_that_a_stock_layer_has_gained_is_refused_by_name(monkeypatch):
    model = make("llama")
    plant(monkeypatch, model.model.norm, lambda stock: lambda self, x, gain=1.001: stock(self, x) * gain)
    with pytest.raises(ValueError, match="argument 'gain'"):
        hf.patch(model)


@pytest.mark.parametrize(
    ("family", "path", "change"),
    [
        ("llama", "rotary_emb", lambda stock: lambda self, x, position_ids: stock(self, x, 2 * position_ids)),
        ("qwen3_next", "layers.0.linear_attn.norm", lambda stock: lambda self, x, gate: stock(self, x, -gate)),
        ("qwen3_moe", "layers.0.mlp.experts", lambda stock: lambda self, x, i, w: stock(self, x, i, w.sqrt())),
    ],
)
def test_a_stock_layer_that_computes_something_else_is_refused(family, path, change, monkeypatch):
    model = make(family)
    plant(monkeypatch, model.model.get_submodule(path), change)
    with pytest.raises(ValueError, match=r"miniature.*% from the stock ones"):
        hf.patch(model)
    assert "Samebits" not in repr(model)


def test_patching_leaves_the_random_generator_alone():
    model = make("llama", rms_norm_eps=3e-6)  # a config whose miniature has not been tried
    state = torch.get_rng_state()
    hf.patch(model)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("use_cache", [None, False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_packed_sequences_are_refused_where_stock_layers_would_mix_them(masked, use_cache):
    mask = torch.ones_like(IDS) if masked else None
    for model in hf.patch(make("gemma"), strict=False), with_stock_layers("qwen3_next"):
        with pytest.raises(ValueError, match="packed sequences"):
            model(IDS, attention_mask=mask, position_ids=RESTARTING, use_cache=use_cache)


def test_packing_that_the_positions_do_not_show_is_refused():
    model, numbered = hf.patch(make("qwen3_5_text")), 1 + (IDS > 9).long()
    with pytest.raises(ValueError, match="axes differ"):
        model(IDS, position_ids=torch.stack((IDS, IDS, IDS // 2)))
    for call in (
        lambda: model(IDS, attention_mask=numbered),
        lambda: hf.score(model, IDS, attention_mask=numbered),
        lambda: model(IDS, seq_idx=numbered.int()),
        lambda: model(IDS, position_ids=RESTARTING, cu_seq_lens_k=torch.tensor([0, 8, 16])),
    ):
        with pytest.raises(ValueError, match="packed sequences"):
            call()


@pytest.mark.parametrize("side", ["left", "right"])
def test_positions_at_padding_may_be_anything(side):
    model, (ids, mask) = hf.patch(make("llama")), batch(side)
    given = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).masked_fill(mask == 0, 1)).logits
    assert_same_bits(given[mask.bool()], model(ids, attention_mask=mask).logits[mask.bool()])


@pytest.mark.parametrize("family", ["mistral", "qwen3_next", "qwen3_5_text", "gpt_oss"])
def test_a_decode_step_reads_nothing_back(family):
    """Or a CUDA graph could not hold it."""
    decoder = Decoder(hf.patch(make(family)), IDS, torch.ones_like(IDS), steps=1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        decoder.logits(IDS[:, 0])
    called = {event.name for event in profile.events()}
    assert "aten::embedding" in called
    assert not called & {"aten::item", "aten::_local_scalar_dense", "aten::nonzero", "aten::lift_fresh"}


@pytest.mark.gpu
def test_a_pass_with_positions_can_be_captured():
    model, ids = hf.patch(make("llama", "cuda")), IDS.cuda()
    positions, graph = ids - 1, torch.cuda.CUDAGraph()
    eager = model(ids, position_ids=positions).logits
    with torch.cuda.graph(graph):
        logits = model(ids, position_ids=positions).logits
    graph.replay()
    assert_same_bits(logits, eager)


def with_a_tangent(model, ids, **inputs):
    with forward_ad.dual_level():
        embeddings = model.get_input_embeddings()(ids)
        model(inputs_embeds=forward_ad.make_dual(embeddings, torch.ones_like(embeddings)), **inputs)


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "gemma"])
def test_a_refused_call_leaves_the_cache_as_it_was(family):
    model = hf.patch(make(family), strict=False)
    cache, rest = DynamicCache(config=model.config), IDS[:, 9:]
    model(IDS[:, :9], past_key_values=cache)
    for inputs, message in [
        ({"position_ids": RESTARTING[:, 9:]}, "packed"),
        ({"position_ids": RESTARTING[:, 9:], "attention_mask": torch.ones_like(IDS)}, "packed"),
        ({"cu_seq_lens_q": torch.tensor([0, 3, 7])}, "packed"),
        ({"attention_mask": torch.ones(1, 1, 7, 16, dtype=torch.bool)}, "4-D"),
        ({"attention_mask": (IDS != 4).long()}, "hole"),
        ({"novelty": 1}, "'novelty'"),
        ({"output_attentions": True}, "output_attentions"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(rest, past_key_values=cache, **inputs)
    with pytest.raises(ValueError, match="forward-mode"):
        with_a_tangent(model, rest, past_key_values=cache)
    assert_same_bits(model(rest, past_key_values=cache).logits, in_chunks(model, cuts=(0, 9, 16))[:, 9:])


def test_dropout_is_refused_before_the_first_layer():
    model = hf.patch(make("qwen3_next", attention_dropout=0.1)).train()
    cache = DynamicCache(config=model.config)
    with pytest.raises(ValueError, match="dropout"):
        model(IDS, past_key_values=cache)
    assert_same_bits(model.eval()(IDS, past_key_values=cache).logits, model(IDS).logits)


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_a_cache_that_an_interrupt_tore_is_refused(family):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = hf.patch(make(family))
    cache = DynamicCache(config=model.config)
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(IDS, past_key_values=cache)
    with pytest.raises(ValueError, match="half updated"):
        model(IDS, past_key_values=cache)


def test_a_cache_that_may_change_its_keys_is_refused():
    class RoundingLayer(DynamicLayer):
        pass

    for cache in Cache(layers=[RoundingLayer(), RoundingLayer()]), Cache(layer_class_to_replicate=RoundingLayer):
        with pytest.raises(ValueError, match="RoundingLayer"):
            hf.patch(make("llama"))(IDS, past_key_values=cache)
    with pytest.raises(ValueError, match="no recurrent state for layer 0"):
        hf.patch(make("qwen3_next"))(IDS, past_key_values=DynamicCache())


def test_assisted_generation_is_right_or_refused():
    options = {"max_new_tokens": 6, "do_sample": False}
    model, prompt = hf.patch(make("llama")), IDS.repeat(1, 2)
    assert torch.equal(model.generate(prompt, prompt_lookup_num_tokens=3, **options), model.generate(prompt, **options))
    with pytest.raises(ValueError, match="assisted generation"):
        hf.patch(make("qwen3_next")).generate(prompt, prompt_lookup_num_tokens=3, **options)


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "gpt_oss"])
def test_autocast_changes_no_bit(family, device):
    model, ids = hf.patch(make(family, device)), IDS.to(device)
    logits, drawn = model(ids).logits, hf.generate(model, ids, seeds=0, max_new_tokens=4)
    with torch.autocast(device, torch.float16):
        assert_same_bits(model(ids).logits, logits)
        assert_same_bits(hf.generate(model, ids, seeds=0, max_new_tokens=4).logprobs, drawn.logprobs)
        assert_same_bits(hf.score(model, drawn.sequences)[:, -4:], drawn.logprobs)


@pytest.mark.parametrize("gradients", [False, True])
def test_a_tangent_is_refused(gradients):
    model = hf.patch(make("llama"))
    with torch.set_grad_enabled(gradients):
        with pytest.raises(ValueError, match="forward-mode"):
            with_a_tangent(model, IDS)
        x = torch.ones(2, 64, dtype=torch.bfloat16)
        with pytest.raises(ValueError, match="forward-mode"):
            torch.func.jvp(model.lm_head, (x,), (x,))


def test_forward_called_as_a_method_steps_over_padding():
    model, (ids, mask) = hf.patch(make("qwen3_next")).model, batch("left")
    assert_same_bits(model.forward(ids, mask)[0][2, -3:], model(ids[2:, -3:])[0][0])


def test_a_deleted_model_is_freed_without_the_collector():
    model = copy.deepcopy(hf.patch(make("llama"), quantize="fp8_row"))
    model(IDS)
    gc.collect()
    gc.disable()
    try:
        modules = [weakref.ref(module) for module in model.modules()]
        del model
        assert not any(module() for module in modules)
    finally:
        gc.enable()
