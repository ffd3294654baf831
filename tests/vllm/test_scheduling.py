"""Whatever vLLM's scheduler does to a request, and whichever weights were there before, its bits stay."""

import pytest
import torch
from safetensors.torch import load_file
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.version import __version_tuple__

from engines import DEVICE, assert_equals_hf, drawn, engine, generated, prompts, run, saved
from hf_support import make
from samebits import hf

LONG = {"max_model_len": 5120, "max_num_batched_tokens": 4100, "kv_cache_memory_bytes": 2**26}
NGRAMS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


@pytest.mark.parametrize("family", ["qwen2", "qwen3_next"])
def test_a_long_prompt_after_a_cached_prefix_or_cut_by_other_traffic(family, tmp_path):
    folder, (prompt,) = saved(tmp_path, family, max_position_embeddings=8192), prompts(5000)
    cold, cached = generated(hf.load(folder).to(DEVICE), prompt, 0, 2), []
    with engine(folder, enable_prefix_caching=True, **LONG) as llm:
        for length in 1, 511, 2048, 4097:
            run(llm, [prompt[:length]], max_tokens=1)
            (result,) = run(llm, [prompt], max_tokens=2)
            assert drawn(result) == cold
            cached.append(result.num_cached_tokens)
            llm.reset_prefix_cache()
        for cut in 1, 1023, 4097:
            assert drawn(run(llm, [*prompts(4100 - cut), prompt], max_tokens=2, seed=0)[1]) == cold
            llm.reset_prefix_cache()
    assert cached[0] == 0 < cached[2] <= 2048 < cached[3]


@pytest.fixture
def preempted(monkeypatch):
    requests, stock = [], Scheduler._preempt_request

    def preempt(self, request, *args, **kwargs):
        requests.append(request.request_id)
        return stock(self, request, *args, **kwargs)

    monkeypatch.setattr(Scheduler, "_preempt_request", preempt)
    return requests


@pytest.mark.parametrize("speculation", [None, NGRAMS], ids=["plain", "ngram"])
def test_a_request_that_is_preempted(speculation, preempted, tmp_path):
    if speculation and __version_tuple__ < (0, 27):
        pytest.skip("this vLLM's second model runner has no n-gram speculation")
    folder, batch = saved(tmp_path, "llama"), [2 * each for each in prompts(14, 15, 13)]
    options = {"num_gpu_blocks_override": 7, "block_size": 16, "max_model_len": 64, "async_scheduling": not speculation}
    with engine(folder, speculative_config=speculation, disable_log_stats=False, **options) as llm:
        results = run(llm, batch, max_tokens=12, top_k=2)
        counts = {each.name: getattr(each, "value", None) for each in llm.get_metrics()}
    model = hf.load(folder).to(DEVICE)
    assert preempted
    assert list(map(drawn, results)) == [generated(model, prompt, i, 12, top_k=2) for i, prompt in enumerate(batch)]
    if speculation:
        assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]


@pytest.mark.skipif(__version_tuple__ < (0, 27), reason="this vLLM's second model runner has no n-gram speculation")
@pytest.mark.parametrize("caches_prefixes", [False, True])
def test_a_hybrid_goes_on_from_its_last_accepted_draft(caches_prefixes, tmp_path):
    """The first request crosses into a new page of states while it speculates, and the second is still a prompt."""
    options = {"enable_prefix_caching": caches_prefixes, "max_model_len": 1024, "max_num_batched_tokens": 512}
    folder = saved(tmp_path, "qwen3_next", max_position_embeddings=1024, vocab_size=8)
    with engine(folder, speculative_config=NGRAMS, disable_log_stats=False, **options) as llm:
        page = llm.llm_engine.vllm_config.cache_config.block_size
        batch = prompts(page - 5, 900, vocabulary=8)
        results = run(llm, batch, max_tokens=14, top_k=2)
        longer = batch[0] + drawn(results[0])[0]
        (again,) = run(llm, [longer], max_tokens=1)
        counts = {each.name: getattr(each, "value", None) for each in llm.get_metrics()}
    model = hf.load(folder).to(DEVICE)
    assert list(map(drawn, results)) == [generated(model, prompt, i, 14, top_k=2) for i, prompt in enumerate(batch)]
    assert drawn(again) == generated(model, longer, 0, 1)
    assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_two_requests_in_a_large_graph_after_a_larger_step(tmp_path):
    graphs = {"compilation_config": {"cudagraph_capture_sizes": [64]}, "max_num_seqs": 64, "max_num_batched_tokens": 64}
    with engine(saved(tmp_path, "qwen3_next"), **graphs) as llm:
        run(llm, prompts(*range(1, 61)))
        assert_equals_hf(llm, hf.load(tmp_path).to(DEVICE), lengths=(3, 4))


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_sleep_and_wake(tmp_path):
    """Level 2 discards the weights."""
    with engine(saved(tmp_path, "qwen3_moe"), enable_sleep_mode=True) as llm:
        model = hf.load(tmp_path).to(DEVICE)
        for level in 1, 2:
            llm.sleep(level)
            llm.wake_up()
            if level == 2:
                llm.collective_rpc("reload_weights")
            assert_equals_hf(llm, model, lengths=(33,))


def other_weights(family):
    model = make(family)
    for weight in model.parameters():
        weight.data = weight.data.flip(0)
    return model


@pytest.mark.parametrize("format", [None, "fp8_128x128"])
def test_new_weights_give_a_fresh_engines_bits(format, tmp_path):
    """First as a trainer sends them, one at a time, and then from the first checkpoint again."""
    folder, trainer = saved(tmp_path, "qwen3_moe"), other_weights("qwen3_moe")
    with engine(folder, additional_config={"samebits": {"quantize": format}}) as llm:
        run(llm, prompts(33))
        (model,) = llm.apply_model(lambda model: model)
        addresses = [getattr(x, "weight", x).data.data_ptr() for x in model.store.entries.values()]
        for pair in trainer.state_dict().items():
            model.load_weights([pair])
        llm.reset_prefix_cache()
        assert_equals_hf(llm, hf.patch(trainer, quantize=format).to(DEVICE), lengths=(33,))

        llm.collective_rpc("reload_weights")
        llm.reset_prefix_cache()
        assert_equals_hf(llm, hf.load(folder, quantize=format).to(DEVICE), lengths=(33,))
        assert addresses == [getattr(x, "weight", x).data.data_ptr() for x in model.store.entries.values()]


def test_a_bad_update_is_named_and_a_partial_one_stops_the_engine(tmp_path):
    folder = saved(tmp_path, "qwen3_moe")
    with engine(folder) as llm:
        (model,) = llm.apply_model(lambda model: model)
        norm = "model.norm.weight", torch.zeros(64)
        for bad, message in (
            (("lm_head.weight", torch.zeros(3, 64)), r"shape \[3, 64\]"),
            (("x.weight", norm[1]), "x.weight"),
        ):
            with pytest.raises(ValueError, match=message):
                model.load_weights([norm, bad])
        assert_equals_hf(llm, hf.load(folder).to(DEVICE), lengths=(3,))

        model.load_weights(
            [pair for pair in load_file(tmp_path / "model.safetensors").items() if ".0.mlp.experts.1." in pair[0]]
        )
        with pytest.raises(ValueError, match=r"half updated: model\.layers\.0\.mlp\.experts"):
            run(llm, prompts(3))
