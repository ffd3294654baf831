"""samebits.nn without the adapter: a bare state dict, paged and plain caches, and a user's own family."""

import collections

import pytest
import torch

import samebits as sb
from hf_support import DECODER, WHOLE, assert_same_bits, batch, make
from samebits import hf, nn
from samebits.nn import families
from support import run_python

IDS = torch.arange(1, 9)[None]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def test_every_family_has_a_test_model():
    assert WHOLE.keys() == families.BUILT_IN.keys()


def step(model, cache, page_table, requests):
    """`requests` has the tokens so far of each sequence that takes part, and how many of them are in the cache."""
    ids = torch.cat([tokens[done:] for tokens, done in requests.values()])

    def ints(values):
        return torch.tensor(list(values), device=ids.device)

    places = [(row, i) for row, (tokens, done) in requests.items() for i in range(done, len(tokens))]
    rows, positions = ints(places).unbind(1)
    tokens = nn.Batch(
        positions,
        ints([0, *(len(tokens) - done for tokens, done in requests.values())]).cumsum(0),
        cache=cache,
        slots=page_table[rows, positions // cache.page_length] * cache.page_length + positions % cache.page_length,
        lengths=ints(len(tokens) for tokens, _ in requests.values()),
        page_table=page_table[list(requests)],
        state_slots=ints(requests),
        has_state=ints(done > 0 for _, done in requests.values()),
    )
    return dict(zip(places, model.logits(model.hidden_states(ids, tokens)), strict=True))


def served(model, ids):
    """Three requests that come and go, with prompts in chunks beside decode steps."""
    cache, page_table = nn.Cache(pages=15, page_length=4, sequences=3), (torch.arange(15) * 7 % 15).view(3, 5)
    logits, done = {}, collections.Counter()
    for ends in {1: 5}, {0: 9, 1: 6}, {2: 18, 1: 7, 0: 19}, {1: 19, 2: 19}:
        logits |= step(model, cache, page_table.to(ids.device), {i: (ids[i, :end], done[i]) for i, end in ends.items()})
        done |= collections.Counter(ends)
    return torch.stack([logits[place] for place in sorted(logits)]).view(3, 19, -1)


@pytest.mark.parametrize("family", WHOLE)
def test_a_state_dict_over_a_paged_cache_has_the_patched_models_bits(family, device):
    patched, (ids, _) = hf.patch(make(family, device)), batch("none", device)
    assert_same_bits(served(nn.Model(patched.config, patched.state_dict()), ids), patched(ids).logits)


def test_an_fp8_cache_has_the_same_bits_however_the_tokens_come(device):
    def fp8_cache():
        data = torch.zeros(2, 1, 8, 1, 128, device=device).to(torch.float8_e4m3fn)
        return tuple(sb.Quantized(each, torch.tensor(0.05, device=device), "fp8_tensor") for each in data)

    stock, ids = make("qwen3", device), IDS[0].to(device)
    model, table = nn.Model(stock.config, stock.state_dict()), ids.new_zeros(1, 1)
    at_once, by_token = (nn.Cache(1, 8, layers={0: fp8_cache(), 1: fp8_cache()}) for _ in range(2))
    logits = torch.stack(list(step(model, at_once, table, {0: (ids, 0)}).values()))
    assert_same_bits(
        torch.stack([step(model, by_token, table, {0: (ids[: i + 1], i)})[0, i] for i in range(8)]), logits
    )
    assert 0 < torch.dist(logits, hf.patch(stock)(ids[None]).logits[0]) < 0.1 * logits.norm()


def test_a_weight_that_is_missing_or_left_over_is_named():
    model = make("llama")
    state, name = model.state_dict(), "model.layers.1.mlp.up_proj.weight"
    for given, message in [
        ({key: x for key, x in state.items() if key != name}, f"lack {name}"),
        (state | {f"{name}_scale": torch.ones(())}, f"{name}_scale, which the model does not use"),
    ]:
        with pytest.raises(ValueError, match=message):
            nn.Model(model.config, given).hidden_states(IDS, nn.Batch(IDS - 1))


def test_it_imports_neither_transformers_nor_vllm():
    assert run_python("import samebits.nn; print({'transformers', 'vllm'} & sys.modules.keys())") == "set()"


def test_a_dense_layer_takes_eight_calls(monkeypatch):
    model, calls = hf.patch(make("qwen3", num_hidden_layers=1)), []
    model(IDS)

    def count(name):
        own = getattr(sb, name)
        monkeypatch.setattr(sb, name, lambda *args, **options: calls.append(name) or own(*args, **options))

    for name in "rms_norm", "merged_gemm", "gemm", "rope", "attention", "activation":
        count(name)
    model(IDS)
    assert calls[:-2] == ["rms_norm", "merged_gemm", "rope", "attention", "gemm", "rms_norm", "merged_gemm", "gemm"]


def gemma(config, **changes):
    mlp = nn.Mlp.of(config)
    layer = nn.Layer.of(config, nn.Attention.of(config, **changes), mlp, norm_offset=1)
    embedding = nn.Embedding("embed_tokens", config.hidden_size**0.5)
    return nn.Decoder.of(config, [layer] * config.num_hidden_layers, norm_offset=1, embedding=embedding)


@pytest.fixture
def _forget_families():
    yield
    families.REGISTERED.clear()


@pytest.mark.usefixtures("_forget_families")
def test_a_registered_family_keeps_the_promise():
    hf.register_family("gemma", gemma)
    model = make("gemma")
    stock = model(IDS).logits
    drawn = hf.generate(hf.patch(model), IDS, seeds=0, max_new_tokens=4)
    assert_same_bits(hf.score(model, drawn.sequences)[:, -4:], drawn.logprobs)
    assert torch.dist(model(IDS).logits, stock) < 0.02 * stock.norm()


@pytest.mark.usefixtures("_forget_families")
@pytest.mark.parametrize(
    ("family", "describe", "message"),
    [
        ("gemma", lambda config: gemma(config, scale=1.0), "miniature.*mend the description"),
        ("gemma", lambda config: gemma(config, norm_offset=1), "a part 'q_norm' in a GemmaAttention"),
        ("ministral", families.llama, "uses '(layer_types|sliding_window)'"),
        ("gemma", lambda _: None, "returned a NoneType"),
    ],
)
def test_a_wrong_description_is_refused(family, describe, message):
    hf.register_family(family, describe)
    with pytest.raises((TypeError, ValueError), match=message):
        hf.patch(make(family, **DECODER))


def test_a_built_in_family_cannot_be_replaced():
    with pytest.raises(ValueError, match="built in"):
        hf.register_family("llama", gemma)
