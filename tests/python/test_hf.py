"""samebits.hf on tiny random models of each family. The oracle is the stock model in FP32."""

import copy

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, DynamicCache, StaticCache

import samebits as sb
from samebits import hf

pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events")

VOCABULARY = 97
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**SIZES, "num_key_value_heads": 1, "head_dim": 32}
MIXED_LAYERS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
FAMILIES = {
    "llama": {**DECODER, "tie_word_embeddings": True},
    "qwen2": {**DECODER, **MIXED_LAYERS},
    "qwen3": {**DECODER, "head_dim": 128},
    "mistral": {**DECODER, "sliding_window": 5},
    "bert": SIZES,
    "modernbert": {**SIZES, "local_attention": 6, "global_attn_every_n_layers": 2},
}
DECODERS = ["llama", "qwen2", "qwen3", "mistral"]


def make(family, device="cpu", dtype=torch.bfloat16, **changes):
    """Weights large enough that attending to one wrong key shows."""
    torch.manual_seed(0)
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    settings = FAMILIES.get(family, {}) | changes
    config = AutoConfig.for_model(family, vocab_size=VOCABULARY, initializer_range=0.12, **tokens, **settings)
    auto = AutoModel if "bert" in family or family in ("mpnet", "t5") else AutoModelForCausalLM
    model = auto.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    return model.to(device)


def batch(side, device="cpu", lengths=(19, 12, 3)):
    ids = torch.randint(1, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = {"right": mask, "left": mask.flip(1), "none": torch.ones_like(mask)}[side]
    return (ids * mask).to(device), mask.long().to(device)


def assert_as_close_as_stock(ours, stock, exact):
    def error(out):
        return float(((out.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).max())

    assert error(ours) <= 2 * error(stock) < 0.15


def three_models(family, device, **options):
    stock = make(family, device, **options)
    return hf.patch(copy.deepcopy(stock)), stock, copy.deepcopy(stock).float()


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


def test_fp16_weights(device):
    ids, _ = batch("none", device)
    assert_as_close_as_stock(*(m(ids).logits for m in three_models("llama", device, dtype=torch.float16)))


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
@pytest.mark.parametrize("family", ["llama", "mistral"])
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
    """In the first layer, whose inputs pass through no norm that could depend on the batch's other rows."""
    model = hf.patch(make("mistral", device, sliding_window=150, num_hidden_layers=1))
    model.model.layers[0].input_layernorm = torch.nn.Identity()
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


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_every_product_runs_on_samebits(family):
    model = hf.patch(make(family))
    ids, mask = batch("right")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(ids, attention_mask=mask)
    called = {event.name for event in profile.events()}
    assert "aten::embedding" in called
    assert not called & {"aten::linear", "aten::mm", "aten::addmm", "aten::scaled_dot_product_attention"}


def test_reads_of_the_device_do_not_grow_with_depth():
    def reads(layers):
        model = hf.patch(make("llama", num_hidden_layers=layers))
        ids, mask = batch("left")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model(ids, attention_mask=mask)
        return sum(event.name == "aten::item" for event in profile.events())

    assert 0 < reads(1) == reads(4)


def test_patch_shares_the_weights_and_unpatch_restores_the_stock_bits(tmp_path):
    model = make("llama")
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
    assert hf.unpatch(hf.unpatch(model)) is model
    assert repr(model) == description
    assert torch.equal(model(ids).logits, stock)
    assert torch.equal(twin(ids).logits, patched)
    assert torch.equal(hf.unpatch(twin)(ids).logits, stock)


def test_forward_works_with_gradients_on_and_backward_is_refused():
    model = hf.patch(make("llama"))
    ids, _ = batch("none")
    with torch.enable_grad():
        result = model(ids, labels=ids)
    assert torch.equal(result.logits, model(ids).logits)
    with pytest.raises(ValueError, match="gradients"):
        result.loss.backward()


def test_inference_mode():
    model = hf.patch(make("llama"))
    ids, mask = batch("left")
    with torch.inference_mode():
        logits = model(ids, attention_mask=mask).logits
    assert torch.equal(logits, model(ids, attention_mask=mask).logits)


def offloaded():
    model = make("llama")
    model.lm_head.forward = model.lm_head.forward
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make("llama", dtype=torch.float32), r"float32 weights.*dtype=torch.bfloat16"),
        (lambda: make("llama", head_dim=288), "head dimension 288"),
        (lambda: make("llama", output_attentions=True, attn_implementation="eager"), "output_attentions"),
        (lambda: make("gemma2", **DECODER), "softcap"),
        (lambda: make("mpnet", **SIZES), "MPNetSelfAttention.*AttentionInterface"),
        (lambda: make("gpt2", n_embd=64, n_layer=1, n_head=2), "Conv1D"),
        (lambda: make("mixtral", **DECODER, num_local_experts=2), "not a plain nn.Linear"),
        (lambda: make("mamba", hidden_size=16, num_hidden_layers=1), "no attention layer"),
        (offloaded, "lm_head.*forward was replaced"),
    ],
)
def test_a_refused_patch_leaves_the_model_as_it_was(build, message):
    def state():
        return repr(model), model.config._attn_implementation, set(vars(model)), len(model._forward_pre_hooks)

    model = build()
    before = state()
    with pytest.raises((TypeError, ValueError), match=message):
        hf.patch(model)
    assert state() == before


def test_only_transformers_models_are_taken():
    with pytest.raises(TypeError, match=r"Linear.*PreTrainedModel"):
        hf.patch(torch.nn.Linear(8, 8))


def test_a_second_model_on_one_config_is_refused():
    first = hf.patch(make("llama"))
    with pytest.raises(ValueError, match="shares its config"):
        hf.patch(transformers.LlamaForCausalLM(first.config))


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
        (lambda m: m(IDS, position_ids=torch.arange(8)[None] % 4, use_cache=False), "packed"),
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
