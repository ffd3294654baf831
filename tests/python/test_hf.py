"""samebits.hf on tiny random models of each family. The oracle is the stock model in FP32."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache, StaticCache

import samebits as sb
from hf_support import DECODER, FAMILIES, SIZES, WHOLE, batch, make, three_models
from samebits import hf

pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events", "ignore::samebits.hf.PartialPatchWarning")

DECODERS = [*WHOLE, "gemma"]


def assert_as_close_as_stock(ours, stock, exact):
    def error(out):
        return float(((out.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).max())

    assert error(ours) <= 2 * error(stock) < 0.15
    assert torch.dist(ours.float(), exact) <= 1.25 * torch.dist(stock.float(), exact)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("side", ["none", "left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_real_tokens_match_the_stock_model(family, side, device):
    ids, mask = batch(side, device)
    given = None if side == "none" else mask
    assert_as_close_as_stock(*(m(ids, attention_mask=given)[0][mask.bool()] for m in three_models(family, device)))


LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"dtype": torch.float16}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh", "attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4, **LLAMA3_ROPE}}),
        ("llama", {"hidden_act": "relu", "rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
        ("llama", {"sliding_window": 4096}),  # which Llama ignores
        ("mistral", {"is_causal": False}),
        ("qwen3_moe", {"mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 5}),
        ("qwen3_next", {"gdn": "chunked"}),
        ("glm4_moe", {"use_qk_norm": False, "norm_topk_prob": False}),
    ],
)
def test_variants(family, changes, device):
    ids, _ = batch("none", device)
    assert_as_close_as_stock(*(m(ids).logits for m in three_models(family, device, **changes)))


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "gpt_oss", "mixtral", "olmoe", "glm4_moe"]
)
def test_routers_choose_as_the_stock_ones_do(family):
    def route(model):
        router = next(module for module in model.modules() if type(module).__name__.endswith("Router"))
        logits, weights, ids = router(x.to(model.dtype))
        return logits, torch.zeros_like(logits).scatter(1, ids, weights)

    x = torch.randn(50, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    ours, _, exact = three_models(family, "cpu", num_experts_per_tok=2, topk_group=2)
    torch.testing.assert_close(route(ours), route(exact), atol=1e-4, rtol=1e-4)


def test_beam_search_reorders_the_recurrent_state():
    ours, _, exact = three_models("qwen3_5_text", "cpu")
    options = {"num_beams": 3, "max_new_tokens": 4, "length_penalty": 0.0, "output_scores": True}
    result = ours.generate(IDS, **options, return_dict_in_generate=True)
    chosen = exact(result.sequences).logits[0, -5:-1].log_softmax(1).gather(1, result.sequences[0, -4:, None])
    assert float(result.sequences_scores) == pytest.approx(float(chosen.sum()), abs=0.1)


@pytest.mark.parametrize("padded", [False, True])
def test_cross_attention_sees_the_other_sequence(padded, device):
    ids, mask = batch("right", device)
    memory_mask = batch("right", device, lengths=(2, 7, 5))[1] if padded else None
    memory = torch.randn(3, 7, 64).bfloat16().to(device)
    outs = (
        m(ids, attention_mask=mask, encoder_hidden_states=memory.to(m.dtype), encoder_attention_mask=memory_mask)[0]
        for m in three_models("bert", device, is_decoder=True, add_cross_attention=True)
    )
    assert_as_close_as_stock(*(out[mask.bool()] for out in outs))


@pytest.mark.parametrize("side", ["none", "left"])
@pytest.mark.parametrize("family", DECODERS)
def test_generate_gives_the_logits_of_the_stock_model_on_the_same_tokens(family, side, device):
    ours, *others = three_models(family, device)
    ids, mask = batch(side, device)
    new = 8
    result = ours.generate(
        ids, attention_mask=mask, max_new_tokens=new, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    mask = torch.nn.functional.pad(mask, (0, new), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    scored = (m(result.sequences, attention_mask=mask, position_ids=positions).logits for m in others)
    assert_as_close_as_stock(torch.stack(result.logits, 1), *(logits[:, -new - 1 : -1] for logits in scored))


@pytest.mark.parametrize("side", ["none", "left", "right"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma"])
def test_a_prompt_in_chunks(family, side, device):
    ours, *others = three_models(family, device)
    ids, mask = batch(side, device)
    cache = DynamicCache(config=ours.config)
    chunks = [
        ours(ids[:, begin:end], attention_mask=None if side == "none" else mask[:, :end], past_key_values=cache).logits
        for begin, end in [(0, 6), (6, 7), (7, 14), (14, 19)]
    ]
    outs = torch.cat(chunks, 1), *(m(ids, attention_mask=mask).logits for m in others)
    assert_as_close_as_stock(*(out[mask.bool()] for out in outs))


def test_attention_keeps_its_bits_under_left_padding_and_a_trimmed_cache(device, monkeypatch):
    """In FP32, where rounding can't hide a difference."""
    model = hf.patch(make("mistral", device, sliding_window=150, num_hidden_layers=1))
    outs, attention = [], sb.attention

    def record_in_fp32(*args, **kwargs):
        outs.append(attention(*args, **kwargs, out_dtype=torch.float32))
        return outs[-1].bfloat16()

    monkeypatch.setattr(sb, "attention", record_in_fp32)
    ids, mask = batch("left", device, lengths=(337, 300))
    model(ids[1:, 37:])
    positions, cache = (mask.cumsum(1) - 1).clamp(min=0), DynamicCache(config=model.config)
    for part in slice(0, 336), slice(336, 337):
        model(ids[:, part], attention_mask=mask[:, : part.stop], position_ids=positions[:, part], past_key_values=cache)
    alone, prefill, decode = outs
    assert torch.equal(alone[0], torch.cat([prefill[1, 37:], decode[1]]))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_product_runs_on_samebits(family):
    model = hf.patch(make(family), strict=False)
    ids, mask = batch("right")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(ids, attention_mask=mask)
    called = {event.name for event in profile.events()}
    assert "aten::embedding" in called
    assert not called & {"aten::linear", "aten::mm", "aten::addmm", "aten::scaled_dot_product_attention"}
    if family in WHOLE:
        assert_only_exact_arithmetic(lambda: model(ids, attention_mask=mask), divides_by_one=family == "granite")


def assert_only_exact_arithmetic(call, divides_by_one):
    """Whatever PyTorch does to floating-point tensors moves them, rounds them, or takes one sum or product of each."""
    done = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if not op.is_view and any(torch.is_tensor(x) and x.is_floating_point() for x in tree_leaves(result)):
                done.add(op.overloadpacket.__name__)
            return result

    with Watch():
        call()
    moves = {
        "embedding",
        "cat",
        "clone",
        "copy_",
        "_to_copy",
        "_unsafe_view",
        "index",
        "full",
        "zeros_like",
        "new_zeros",
    }
    assert "embedding" in done
    done.discard("div" if divides_by_one else "")
    assert not {name for name in done - moves - {"add", "mul", "zeros"} if "empty" not in name}


def test_reads_of_the_device_do_not_grow_with_depth():
    def reads(layers):
        model = hf.patch(make("llama", num_hidden_layers=layers))
        ids, mask = batch("left")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model(ids, attention_mask=mask)
        return sum(event.name == "aten::item" for event in profile.events())

    assert 0 < reads(1) == reads(4)


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "gpt_oss"])
def test_patch_shares_the_weights_and_unpatch_restores_the_stock_bits(family, tmp_path):
    model = make(family, tie_word_embeddings=True)
    ids, _ = batch("none")
    stock, description = model(ids).logits, repr(model)
    addresses = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}

    assert hf.patch(hf.patch(model)) is model
    assert {name: tensor.data_ptr() for name, tensor in model.state_dict().items()} == addresses
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path)
    assert "samebits" not in (tmp_path / "config.json").read_text()

    twin = copy.deepcopy(model)
    patched = model(ids).logits
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, patched)
    assert hf.unpatch(hf.unpatch(model)) is model
    assert repr(model) == description
    assert torch.equal(model(ids).logits, stock)
    assert torch.equal(twin(ids).logits, patched)
    assert torch.equal(hf.unpatch(twin)(ids).logits, stock)


def test_hidden_states_and_router_logits_are_still_recorded():
    result = hf.patch(make("qwen3_next"))(IDS, output_hidden_states=True, output_router_logits=True)
    assert [len(result.hidden_states), len(result.router_logits)] == [3, 2]


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "qwen3_5_text", "gpt_oss"])
def test_forward_works_with_gradients_on(family):
    model = hf.patch(make(family))
    ids, _ = batch("none")
    with torch.enable_grad():
        result = model(ids, labels=ids)
    assert torch.equal(result.logits, model(ids).logits)


def test_inference_mode():
    model = hf.patch(make("llama"))
    ids, mask = batch("left")
    with torch.inference_mode():
        logits = model(ids, attention_mask=mask).logits
    assert torch.equal(logits, model(ids, attention_mask=mask).logits)


MLA = {"num_key_value_heads": 2, "first_k_dense_replace": 1, "n_routed_experts": 16, "moe_intermediate_size": 8}


def offloaded():
    model = make("llama")
    model.lm_head.forward = model.lm_head.forward
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make("llama", dtype=torch.float64), r"float64 weights.*dtype=torch.bfloat16"),
        (lambda: make("llama", head_dim=288), "head dimension 288"),
        (lambda: make("llama", output_attentions=True, attn_implementation="eager"), "output_attentions"),
        (lambda: make("gemma3_text", attn_logit_softcapping=30.0), "attn_logit_softcapping=30"),
        (lambda: make("olmoe", clip_qkv=8.0), "clip_qkv=8"),
        (lambda: make("deepseek_v3", **SIZES, **MLA), r"multi-head latent attention \(MLA\), which is unsupported"),
        (lambda: make("mpnet", **SIZES), "MPNetSelfAttention.*AttentionInterface"),
        (lambda: make("gpt2", n_embd=64, n_layer=1, n_head=2), "Conv1D"),
        (lambda: make("qwen2_moe", **DECODER, num_experts=4), "'qwen2_moe' is an unsupported model family.*nn.Linear"),
        (lambda: make("mamba", hidden_size=16, num_hidden_layers=1), "no attention layer"),
        (offloaded, "lm_head.*forward was replaced"),
        (lambda: make("qwen3_next", linear_key_head_dim=48), r"linear_attn \(Qwen3NextGatedDeltaNet\).*48"),
        (lambda: make("qwen3_moe", hidden_act="tanh"), "activation is 'tanh'.*Qwen3MoeExperts"),
        (lambda: make("llama", quantization_config={"quant_method": "gptq"}), "quantized with gptq"),
    ],
)
def test_a_refused_patch_leaves_the_model_as_it_was(build, message):
    assert_refused(build(), message)


def assert_refused(model, message, **options):
    def state():
        classes = [type(module) for module in model.modules()]
        types = [weight.dtype for weight in model.parameters()]
        return repr(model), model.config._attn_implementation, set(vars(model)), classes, types

    before = state()
    with pytest.raises((TypeError, ValueError), match=message):
        hf.patch(model, **options)
    assert state() == before


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"quantize": "int4"}, "quantize is 'int4'.*'nvfp4'"),
        ("llama", {"gdn": "fast"}, "gdn is 'fast'"),
        ("gpt_oss", {"quantize": "fp8_128x128"}, r"experts \(GptOssExperts\) in fp8_128x128"),
    ],
)
def test_options_that_cannot_apply_are_refused(family, options, message):
    assert_refused(make(family), message, **options)


def with_a_stranger():
    model = make("llama")
    model.model.norm = torch.nn.LayerNorm(64, dtype=torch.bfloat16)
    return model


@pytest.mark.parametrize(
    ("build", "left"),
    [
        (lambda: make("gemma"), "'gemma' is an unsupported model family.*GemmaRMSNorm"),
        (lambda: make("qwen3_next", rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "dynamic RoPE"),
        (
            lambda: make("gpt_oss", num_experts_per_tok=5, rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
            "dynamic RoPE",
        ),
        (lambda: make("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "dynamic RoPE"),
        (lambda: make("llama", hidden_act="tanh"), "Tanh"),
        (with_a_stranger, "LayerNorm"),
    ],
)
def test_what_stays_on_pytorch_is_named(build, left):
    model = build()
    stock = model(IDS).logits
    assert_refused(model, left)
    with pytest.warns(hf.PartialPatchWarning, match=left):
        hf.patch(model, strict=False)
    assert torch.dist(model(IDS).logits, stock) < 0.05 * stock.norm()
    for call in hf.score, lambda *args: hf.generate(*args, seeds=0), lambda model, _: hf.patch(model):
        with pytest.raises(ValueError, match=left):
            call(model, IDS)


def test_a_second_patch_cannot_change_the_options():
    with pytest.raises(ValueError, match="other options"):
        hf.patch(hf.patch(make("qwen3_next")), gdn="chunked")


def test_only_transformers_models_are_taken():
    with pytest.raises(TypeError, match=r"Linear.*PreTrainedModel"):
        hf.patch(torch.nn.Linear(8, 8))


@pytest.mark.parametrize("route", ["shared config", "loaded"])
def test_a_model_that_only_names_our_attention_is_refused_until_it_is_patched(route, tmp_path):
    first = make("llama")
    first.save_pretrained(tmp_path)
    if route == "loaded":
        second = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="samebits")
    else:
        second = transformers.LlamaForCausalLM(first.config).to(first.dtype).eval()
        second.load_state_dict(first.state_dict())
    expected = hf.patch(first)(IDS).logits
    with pytest.raises(ValueError, match="not patched but whose config names samebits"):
        second(IDS)
    assert torch.equal(hf.patch(second)(IDS).logits, expected)
    assert hf.unpatch(second)(IDS).logits.shape == expected.shape


IDS = torch.arange(1, 9)[None]


def switched(model):
    model.set_attn_implementation("eager")
    model(IDS)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(IDS, attention_mask=torch.tensor([[1, 1, 0, 1, 1, 1, 1, 1]])), "hole"),
        (lambda m: m.generate(IDS, attention_mask=(IDS < 6).long(), max_new_tokens=2), "pad on the left"),
        (lambda m: m(IDS, attention_mask=torch.ones(1, 1, 8, 8, dtype=torch.bool)), "4-D"),
        (lambda m: m(IDS, attention_mask=torch.ones(1, 5)), r"shape \[1, 5\]"),
        (lambda m: m(IDS, position_ids=2 * IDS, use_cache=False), "position_ids that skip"),
        (lambda m: hf.score(m, IDS, position_ids=2 * IDS), "position_ids that skip"),
        (lambda m: m(IDS, attention_mask=IDS > 0, position_ids=IDS.clamp(max=5)), "repeat or fall"),
        (lambda m: m(IDS, position_ids=IDS[:, :5]), r"position_ids has shape \[1, 5\]"),
        (lambda m: m.model.layers[0](torch.zeros(1, 8, 64)), "DecoderLayer by itself"),
        (lambda m: m(IDS, cu_seq_lens_q=torch.tensor([0, 4, 8])), "packed"),
        (lambda m: m(IDS, position_bias=torch.zeros(1, 2, 8, 8)), "position_bias"),
        (lambda m: m(IDS, softcap=30.0), "softcap"),
        (lambda m: m(IDS, output_attentions=True), "output_attentions"),
        (lambda m: m(IDS, past_key_values=StaticCache(m.config, max_cache_len=8)), "static cache"),
        (lambda m: m.generate(IDS, max_new_tokens=4, cache_implementation="static"), "static cache"),
        (lambda m: m.train()(IDS), "dropout"),
        (switched, "'eager' attention while patched"),
    ],
)
def test_a_call_that_would_be_wrong_is_refused(family, call, message):
    with pytest.raises(ValueError, match=message):
        call(hf.patch(make(family, attention_dropout=0.1)))
