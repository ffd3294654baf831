"""A patched model's backward pass: its accuracy, promises and losses. The oracle is the stock model in FP32."""

import copy
import pickle

import pytest
import torch
from transformers import DynamicCache
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import samebits as sb
from hf_support import WHOLE, assert_same_bits, batch, make, three_models
from samebits import hf
from samebits.nn import losses
from training_support import KINDS, LONG, assert_same_gradients, distance, gradients, labelled, loss_of


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(losses, "CHUNK", 13)


@pytest.mark.parametrize("family", WHOLE)
def test_gradients_are_as_accurate_as_the_stock_models(family, device):
    inputs = labelled("right", device, lengths=LONG)
    models = three_models(family, device)
    (ours, our_loss), (stock, _), (exact, exact_loss) = ((gradients(x, loss := x(**inputs).loss), loss) for x in models)
    assert our_loss.item() == pytest.approx(exact_loss.item(), rel=5e-3)
    assert ours.keys() == exact.keys()
    assert distance(ours, exact) <= 1.25 * distance(stock, exact)
    for name in exact:  # a small tensor's error is noisy, and would vanish in the whole
        assert distance(ours[name], exact[name]) <= max(3 * distance(stock[name], exact[name]), 0.05), name


@pytest.mark.parametrize("family", [*KINDS, "gemma2", "granite", "gpt_oss"])
def test_logprobs_have_the_bits_of_the_sampler_and_gradients_that_repeat(family, device):
    model = hf.patch(make(family, device))
    ids, mask = batch("left", device)
    options = {"temperature": [0.7, 1.0, 1.3]}
    drawn = hf.generate(model, ids, attention_mask=mask, seeds=1, max_new_tokens=4, **options)

    def scores():
        return hf.logprobs(model, drawn.sequences, attention_mask=drawn.attention_mask, **options)

    assert_same_bits(scores()[:, -4:], drawn.logprobs)
    assert_same_gradients(gradients(model, loss_of(scores())), gradients(model, loss_of(scores())))


@pytest.mark.parametrize("family", ["qwen3_next", "gemma2", "granite"])
def test_the_gradients_of_logprobs_and_entropies_are_those_of_the_logits(family, device):
    model = hf.patch(make(family, device))
    ids, _ = batch("none", device)
    logprobs, entropy = hf.logprobs(model, ids, temperature=0.8, return_entropy=True)
    plain = (model(ids).logits[:, :-1].double() / 0.8).log_softmax(-1)
    expected = plain.gather(2, ids[:, 1:, None])[..., 0], -(plain.exp() * plain).sum(-1)
    for ours, theirs in zip((logprobs, entropy), expected, strict=True):
        torch.testing.assert_close(ours[:, 1:], theirs.float())
        assert distance(*(gradients(model, loss_of(x), retain_graph=True) for x in (ours[:, 1:], theirs))) < 0.02


def embedding_gradients(model, weights, ids, **inputs):
    embeddings = []
    with model.get_input_embeddings().register_forward_hook(lambda _, __, x: embeddings.append(x)):
        logprobs = hf.logprobs(model, ids, **inputs)
    return torch.autograd.grad(logprobs, embeddings, weights.expand_as(logprobs))[0] + 0


@pytest.mark.parametrize("family", [*KINDS, "gpt_oss"])
def test_a_requests_gradients_are_the_same_alone_padded_and_packed(family, device):
    model, weight = hf.patch(make(family, device)), torch.tensor(0.37, device=device)
    ids, _ = batch("none", device)
    alone = embedding_gradients(model, weight, ids[1:2, :12])[0]
    for side in "left", "right":
        padded, mask = batch(side, device)
        padded[1, mask[1] == 1] = ids[1, :12]
        found = embedding_gradients(model, weight, padded, attention_mask=mask)
        assert_same_bits(found[1, mask[1] == 1], alone)
        assert not found[mask == 0].any()
    positions = torch.tensor([[*range(19), *range(12)]], device=device)
    assert_same_bits(
        embedding_gradients(model, weight, ids.flatten()[None, :31], position_ids=positions)[0, 19:], alone
    )


@pytest.mark.parametrize("family", [*KINDS, "gemma3_text"])
def test_a_default_cache_changes_no_gradient_and_can_be_continued(family, device):
    model, inputs = hf.patch(make(family, device)), labelled("left", device)
    out = model(**inputs)
    assert_same_gradients(gradients(model, out.loss), gradients(model, model(**inputs, use_cache=False).loss))
    ids, mask = (torch.nn.functional.pad(inputs[name], (0, 1), value=1) for name in ("input_ids", "attention_mask"))
    cache = out.get("past_key_values") or out["cache"]
    following = model(ids[:, -1:], attention_mask=mask, past_key_values=cache).logits
    assert_same_bits(following, model(ids, attention_mask=mask).logits[:, -1:])
    if family == "qwen3_next":
        with pytest.raises(ValueError, match=r"no gradients.*state"):
            following.sum().backward()


def test_a_gradient_through_a_cached_recurrent_state_is_refused_and_not_dropped():
    model, (ids, _) = hf.patch(make("qwen3_next")).requires_grad_(False), batch("none")
    prefix = model.get_input_embeddings()(ids).requires_grad_()
    cache = DynamicCache(config=model.config)
    model(inputs_embeds=prefix, past_key_values=cache)
    with pytest.raises(ValueError, match="state requires grad"):
        model(ids, past_key_values=cache).logits.sum().backward()


def test_the_backward_pass_leaves_pytorch_no_sum_and_no_function(device):
    model = hf.patch(make("qwen3_next", device, attention_bias=True))
    loss = model(**labelled("left", device), output_router_logits=True).loss
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        loss.backward()
    words = {word for event in profile.events() if "aten::" in event.name for word in event.name[6:].split("_")}
    assert "copy" in words
    assert not words & {"sum", "mean", "mm", "bmm", "addmm", "softmax", "embedding", "exp", "sigmoid", "cumsum", "put"}


def test_no_gradient_reads_memory_that_was_never_written(device):
    model, inputs = hf.patch(make("qwen3_next", device)), labelled("left", device)
    expected = gradients(model, model(**inputs).loss)
    poison = [torch.full((2**size,), torch.nan, device=device) for size in range(4, 20) for _ in range(20)]
    del poison
    assert_same_gradients(gradients(model, model(**inputs).loss), expected)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_next"])
def test_the_routers_loss_is_the_stock_one(family, device):
    model, inputs = hf.patch(make(family, device, router_aux_loss_coef=0.5)), labelled("right", device)
    out = model(**inputs, output_router_logits=True)
    expected = load_balancing_loss_func(out.router_logits, 5, 3, inputs["attention_mask"])
    torch.testing.assert_close(out.aux_loss, expected)
    torch.testing.assert_close(out.loss, model(**inputs).loss + 0.5 * expected)
    assert distance(*(gradients(model, x, retain_graph=True) for x in (out.aux_loss, expected))) < 0.01
    _, aux_loss = hf.logprobs(model, inputs["input_ids"], attention_mask=inputs["attention_mask"], return_aux_loss=True)
    assert_same_bits(aux_loss, out.aux_loss)


def test_the_loss_takes_the_stock_options():
    ours, _, exact = three_models("llama", "cpu")
    ids, _ = batch("none")
    for options in (
        {"labels": ids, "num_items_in_batch": torch.tensor(7)},
        {"labels": ids, "ignore_index": int(ids[0, 3])},
        {"labels": ids, "shift_labels": ids[:, -5:].contiguous(), "logits_to_keep": 5},
    ):
        assert ours(ids, **options).loss.item() == pytest.approx(exact(ids, **options).loss.item(), rel=5e-3)
    loss, logits, *_ = ours(ids, labels=ids, return_dict=False)
    with torch.inference_mode():
        out = ours(ids, labels=ids)
        assert_same_bits(out.logits, logits)
    assert_same_bits(out.loss, loss)
    ours.loss_function = lambda logits, **_: logits.max()
    assert ours(ids, labels=ids).loss == logits.max()


def test_a_batch_without_labels_gives_every_weight_zeros(device):
    model, (ids, _) = hf.patch(make("llama", device, tie_word_embeddings=False)), batch("none", device)
    for loss in (
        model(ids, labels=torch.full_like(ids, -100), num_items_in_batch=5).loss,
        hf.logprobs(model, ids, scored=torch.zeros_like(ids), return_entropy=True)[0].sum(),
    ):
        found = gradients(model, loss)
        assert len(found) == len(list(model.parameters()))
        assert not any(x.any() for x in (loss, *found.values()))


def test_no_more_than_a_chunk_of_logits_exists_until_they_are_read(monkeypatch):
    model, (ids, _) = hf.patch(make("llama", vocab_size=101)), batch("none")
    expected, gemm, rows = model(ids).logits, sb.gemm, []

    def recording(a, b, **options):
        rows.extend([len(a)] * (len(b) == 101))
        return gemm(a, b, **options)

    monkeypatch.setattr(sb, "gemm", recording)
    out = model(ids, labels=ids)
    logits = out.logits.float()
    out.loss.backward()
    hf.logprobs(model, ids).sum().backward()
    assert max(rows) == 13
    assert_same_bits(logits, expected)
    assert out.logits.tolist() == expected.tolist()
    assert torch.equal(pickle.loads(pickle.dumps(out.logits)), expected)
    assert_same_gradients(*(gradients(model, loss_of(x[:, 1:])) for x in (model(ids, labels=ids).logits, expected)))


def test_logits_are_not_computed_from_a_newer_head():
    model, (ids, _) = hf.patch(make("llama")), batch("none")
    out = model(ids, labels=ids)
    out.loss.backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()
    with pytest.raises(ValueError, match="after the head has changed"):
        out.logits.argmax()


def test_deferred_logits_act_as_plain_ones_or_refuse():
    model, (ids, _) = hf.patch(make("qwen3")), batch("none")
    model.lm_head.weight.register_hook(lambda grad: grad / 2)
    assert_same_gradients(*(gradients(model, loss_of(model(ids, labels=x).logits)) for x in (ids, None)))
    with pytest.raises(ValueError, match="hook lm_head"):
        model(ids, labels=ids).logits.retain_grad()
    with torch.no_grad():
        assert_same_bits(torch.from_dlpack(model(ids, labels=ids).logits), model(ids).logits)
    out = model(ids, labels=ids)
    hf.unpatch(model)
    with pytest.raises(ValueError, match="after the head has changed"):
        out.logits.sum()


def test_torch_compile_leaves_a_patched_model_alone():
    def backend(graph, inputs):
        raise AssertionError("a graph was captured")

    model, (ids, _) = copy.deepcopy(hf.patch(make("gemma2"))), batch("none")
    compiled = torch.compile(model, backend=backend)
    assert_same_bits(compiled(ids, labels=ids).loss, model(ids, labels=ids).loss)
    assert_same_bits(hf.logprobs(compiled, ids), hf.score(model, ids))


def test_a_hook_on_the_head_is_heeded():
    model, (ids, _) = hf.patch(make("llama")), batch("none")
    doubled = copy.deepcopy(model)
    doubled.lm_head.weight = torch.nn.Parameter(2 * doubled.lm_head.weight)
    model.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits)
    for loss in lambda x: x(ids, labels=ids).loss, lambda x: hf.logprobs(x, ids).sum():
        assert_same_bits(loss(model), loss(doubled))
        assert distance(*(gradients(x, loss(x))["model.norm.weight"] for x in (model, doubled))) < 0.01


def test_the_padding_tokens_embedding_gets_no_gradient(device):
    model, ids = hf.patch(make("qwen3", device)), torch.tensor([[0, 5, 0, 7]], device=device)
    found = gradients(model, model(ids, labels=ids).loss)["model.embed_tokens.weight"]
    assert found.any(1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, ids: model(ids, labels=ids + 96), "labels holds"),
        (lambda model, ids: model(ids, labels=ids[:, 1:]), "54 labels for the logits of 57"),
        (lambda model, ids: hf.logprobs(model, ids, scored=ids[0]), "scored has shape"),
        (lambda model, ids: hf.logprobs(model, ids, return_aux_loss=True), "records no router"),
        (lambda model, ids: hf.logprobs(model, ids, temperature=torch.ones(3).requires_grad_()), "temperature that"),
        (lambda model, ids: hf.logprobs(model, ids).sum().backward(create_graph=True), "second derivative"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using backward")
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(hf.patch(make("llama")), batch("none")[0])
