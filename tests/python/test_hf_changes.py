"""A model that changes after `patch` keeps the promise, or is refused by the name of what changed."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch import nn
from transformers import AutoModelForSequenceClassification

from hf_support import assert_same_bits, batch, make, publish_fp8
from samebits import hf
from samebits.hf import patching

IDS = torch.arange(1, 9)[None]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def lora(**changes):
    targets = ["q_proj", "v_proj", "down_proj"]
    return LoraConfig(**{"r": 4, "target_modules": targets, "init_lora_weights": False, **changes})


def assert_keeps_the_promise(model):
    ids, mask = batch("left", model.device)
    drawn = hf.generate(model, ids, attention_mask=mask, seeds=[1, 2, 3], max_new_tokens=6)
    assert_same_bits(hf.score(model, drawn.sequences[2:, -9:])[0, 3:], drawn.logprobs[2])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        model(ids)
    assert not {event.name for event in profile.events()} & {"aten::linear", "aten::mean", "aten::silu"}


def distance(ours, theirs):
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm())


def new_head(model):
    model.lm_head = nn.Linear(64, 97, dtype=model.dtype)


def new_layer(model):
    model.model.layers[1] = make("llama").model.layers[1]


def new_decoder(model):
    model.model = make("llama").model


def tie(model):
    model.lm_head.weight = model.model.embed_tokens.weight


def resize(model):
    model.resize_token_embeddings(120, mean_resizing=False)


def cut_short(model):
    del model.model.layers[1]


def reordered(model):
    model.model.layers = model.model.layers[::-1]


def early_exit(model):
    model.config.num_hidden_layers = 1


def new_padding_token(model):
    model.config.pad_token_id = 5


@pytest.mark.parametrize(
    "change",
    [
        cut_short,
        reordered,
        early_exit,
        new_padding_token,
        new_head,
        new_layer,
        new_decoder,
        tie,
        resize,
        nn.Module.half,
    ],
)
def test_a_change_after_the_patch_is_as_one_before_it(change):
    early, late = make("llama", tie_word_embeddings=False), hf.patch(make("llama", tie_word_embeddings=False))
    for model in early, late:
        torch.manual_seed(1)
        change(model)
    stock = early(IDS).logits
    assert_same_bits(late(IDS).logits, hf.patch(early)(IDS).logits)
    assert distance(late(IDS).logits, stock) < 0.03
    assert_keeps_the_promise(late)
    assert_same_bits(hf.unpatch(late)(IDS).logits, stock)


@pytest.mark.parametrize("path", ["layers.0", "layers.0.mlp", "layers.1.self_attn.o_proj", "layers.1.self_attn.q_norm"])
def test_a_hook_that_steers_acts_as_in_the_stock_model(path):
    stock = make("qwen3")
    before = stock(IDS).logits
    stock.model.get_submodule(path).register_forward_hook(lambda _, __, out: out + 1)
    assert (
        distance(hf.patch(copy.deepcopy(stock))(IDS).logits, stock(IDS).logits)
        < 0.03
        < distance(before, stock(IDS).logits)
    )


@pytest.mark.parametrize("late", [False, True])
def test_a_kernel_from_the_hub_gives_way_to_ours(late):
    model = hf.patch(make("llama")) if late else make("llama")
    vars(model.model.norm).update(forward=torch.zeros_like, _kernel_repo="kernels-community/liger-kernels")
    model._use_kernels = not late
    assert_same_bits(hf.patch(model)(IDS).logits, hf.patch(make("llama"))(IDS).logits)
    assert not model.train().use_kernels


def test_a_model_that_has_not_changed_is_not_planned_again(tmp_path, monkeypatch):
    publish_fp8(make("qwen3_moe"), tmp_path)
    model = hf.load(tmp_path)
    monkeypatch.setattr(patching, "make_plan", lambda *_, **__: pytest.fail("it was planned again"))
    model.config._experts_implementation = "batched_mm"
    assert model.train().eval().generate(IDS, max_new_tokens=2).shape == (1, 10)


def test_an_embedding_scale_that_differs_from_the_config_is_named():
    model = hf.patch(make("gemma3_text"))
    model.model.embed_tokens.embed_scale.fill_(1)
    with pytest.raises(ValueError, match="embed_scale=1, where its config gives 8"):
        model(IDS)


def test_a_reward_model_takes_an_adapter():
    stock = AutoModelForSequenceClassification.from_config(make("llama", num_labels=1).config).eval()
    model = get_peft_model(stock, lora(task_type="SEQ_CLS")).eval()
    expected, (ids, mask) = model(IDS).logits, batch("right")
    torch.testing.assert_close(hf.patch(model)(IDS).logits, expected, atol=0.05, rtol=0.02)
    assert_same_bits(model(ids, attention_mask=mask).logits[2], model(ids[2:, :3]).logits[0])


def test_a_softcap_that_changes_in_the_config_is_heeded():
    model = hf.patch(make("gemma2"))
    model.config.final_logit_softcapping = 0.5
    assert_same_bits(hf.score(model, IDS), hf.score(hf.patch(make("gemma2", final_logit_softcapping=0.5)), IDS))
    assert model(IDS).logits.abs().max() <= 0.5


def replaced_forward(model):
    norm = model.model.layers[0].input_layernorm
    norm.forward = lambda x: x


def replaced_models_forward(model):
    forward = model.forward
    model.forward = lambda *args, **kwargs: forward(*args, **kwargs)


def stranger(model):
    model.model.norm = nn.LayerNorm(64, dtype=model.dtype)


def rescaled(model):
    model.model.layers[1].self_attn.scaling *= 2


def other_frequencies(model):
    model.model.rotary_emb.inv_freq /= 1.005


def other_config(model):
    model.config.rope_parameters["rope_theta"] *= 2


def hooked_activation(model):
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, out: 2 * out)


def without_a_norm(model):
    model.model.norm = nn.Identity()


def dynamic_rope(model):
    model.model.rotary_emb = make("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}).model.rotary_emb


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (stranger, "LayerNorm"),
        (replaced_forward, "LlamaRMSNorm with a replaced forward"),
        (replaced_models_forward, "LlamaForCausalLM with a replaced forward"),
        (dynamic_rope, "rope_type='dynamic'|other frequencies"),
        (rescaled, "LlamaAttention with scaling="),
        (other_frequencies, "other frequencies"),
        (other_config, "other frequencies"),
        (hooked_activation, "a hook on layers.0.mlp.act_fn"),
        (without_a_norm, "Identity"),
        (nn.Module.float, "float32 weights"),
        (lambda model: model.model.layers[1].mlp.half(), r"layers.1.mlp.gate_proj .*float16 weights"),
        (lambda model: nn.utils.parametrizations.weight_norm(model.lm_head), "lm_head|Parametri"),
        (lambda model: model.add_adapter(lora(use_dora=True)), "Dora"),
    ],
)
def test_a_change_that_would_break_the_promise_is_named(change, message):
    model = hf.patch(make("llama", tie_word_embeddings=False))
    model(IDS)
    change(model)
    for call in lambda: model(IDS), lambda: hf.score(model, IDS), lambda: hf.generate(model, IDS, seeds=0):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_a_model_runs_again_once_the_stranger_has_gone():
    model = hf.patch(make("llama"))
    scores, norm = hf.score(model, IDS), model.model.norm
    stranger(model)
    with pytest.raises(ValueError, match="LayerNorm"):
        copy.deepcopy(model)(IDS)
    model.model.norm = norm
    assert_same_bits(hf.score(model, IDS), scores)


def test_a_lenient_patch_warns_of_a_stranger():
    model = hf.patch(make("llama"), strict=False)
    stranger(model)
    with pytest.warns(hf.PartialPatchWarning, match="LayerNorm"):
        model(IDS)
    with pytest.raises(ValueError, match="LayerNorm"):
        hf.score(model, IDS)


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_training_mode_with_checkpointing_draws_the_tokens_of_eval(family, device):
    model = hf.patch(make(family, device, attention_dropout=0.1))
    expected = hf.generate(model, IDS, seeds=0, max_new_tokens=6)
    model.train().gradient_checkpointing_enable()
    model.lm_head.eval()
    modes = [module.training for module in model.modules()]
    drawn = hf.generate(model, IDS, seeds=0, max_new_tokens=6)
    assert torch.equal(drawn.tokens, expected.tokens)
    assert_same_bits(hf.score(model, drawn.sequences)[:, -6:], expected.logprobs)
    assert [module.training for module in model.modules()] == modes


def test_the_models_own_generate_with_checkpointing_is_right_or_refused():
    def outcome():
        try:
            return model.generate(IDS, max_new_tokens=6, do_sample=False).tolist()
        except ValueError as error:
            return "refused" if "gradient checkpointing" in str(error) else error

    model = hf.patch(make("llama"))
    expected = outcome()
    model.train().gradient_checkpointing_enable()
    assert outcome() in (expected, "refused")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapter_keeps_the_promise(dtype, device):
    model = hf.patch(make("llama", device))
    ids = IDS.to(device)
    base = model(ids).logits
    model.add_adapter(lora(lora_dropout=0.1))
    for name, weight in model.eval().named_parameters():
        if "lora" in name:
            weight.data = weight.data.to(dtype)
    assert_keeps_the_promise(model)
    ours = model(ids).logits
    with pytest.raises(ValueError, match="dropout"):
        model.train()(ids)
    model.eval().disable_adapters()
    assert_same_bits(model(ids).logits, base)
    model.enable_adapters()
    assert distance(ours, hf.unpatch(model)(ids).logits) < 0.03 < 0.2 < distance(ours, base)


@pytest.mark.parametrize("wrap_first", [False, True])
def test_pefts_wrapper_is_patched_scored_and_unpatched(wrap_first, device):
    def wrap(model):
        torch.manual_seed(1)
        return get_peft_model(model, lora(task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"])).eval()

    model, ids = make("llama", device, tie_word_embeddings=False), IDS.to(device)
    stock = wrap(copy.deepcopy(model))(ids).logits
    wrapper = hf.patch(wrap(model)) if wrap_first else wrap(hf.patch(model))
    logits = wrapper(ids).logits
    assert distance(logits, stock) < 0.03
    expected = logits[0, :-1].float().log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
    torch.testing.assert_close(hf.score(wrapper, ids)[0, 1:], expected)
    assert_keeps_the_promise(wrapper)
    assert_same_bits(pickle.loads(pickle.dumps(model))(ids).logits, logits)
    assert hf.unpatch(wrapper) is wrapper
    assert_same_bits(wrapper(ids).logits, stock)


def test_an_adapter_runs_on_quantized_weights_and_cannot_be_merged_into_them():
    wrapper = get_peft_model(hf.patch(make("llama"), quantize="fp8_row"), lora()).eval()
    assert_keeps_the_promise(wrapper)
    logits = wrapper(IDS).logits
    with pytest.raises(ValueError, match="quantized weight"):
        wrapper.merge_adapter()
    assert_same_bits(wrapper(IDS).logits, logits)


def test_a_wrapper_that_adds_tokens_is_refused():
    wrapper = get_peft_model(hf.patch(make("llama")), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ValueError, match="PromptTuningConfig"):
        hf.score(wrapper, IDS)


def test_unpatch_of_a_part_leaves_no_half_patched_model_running():
    model = make("llama")
    stock = model(IDS).logits
    with pytest.raises(ValueError, match="pass the model that it belongs to"):
        hf.unpatch(hf.patch(model).model.layers[0])
    hf.unpatch(model.model)
    with pytest.raises(ValueError, match="unpatch"):
        model(IDS)
    assert_same_bits(hf.unpatch(model)(IDS).logits, stock)


def test_the_class_of_a_patched_model_makes_stock_ones(tmp_path):
    model = make("llama")
    stock, logits = type(model), model(IDS).logits
    hf.patch(model).save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path)
    assert (type(again), again.config.architectures) == (stock, ["LlamaForCausalLM"])
    assert_same_bits(again(IDS).logits, logits)
