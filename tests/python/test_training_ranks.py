"""DDP and FSDP2 on two ranks over gloo. This file is also the program that the ranks run."""

import copy
import datetime
import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist

from hf_support import assert_same_bits, batch, make
from samebits import hf
from samebits.nn import losses
from support import run_python
from training_support import adapted, assert_same_gradients, distance, gradients, loss_of

LENGTHS = (19, 12, 3), (5, 4)  # so that the ranks differ in their numbers of chunks


def loss_on(model, rank, kind):
    ids, mask = batch("right", lengths=LENGTHS[rank])
    if kind == "labels":
        return model(ids, attention_mask=mask, labels=ids.where(mask == 1, -100)).loss
    return loss_of(hf.logprobs(model, ids, attention_mask=mask))


def mean_gradients(model, kind):
    """The sum of two numbers has one order."""
    first, second = (gradients(model, loss_on(model, rank, kind)) for rank in range(2))
    return {name: (first[name].float() + second[name].float()) / 2 for name in first}


def ddp(rank, stock):
    model = hf.patch(copy.deepcopy(stock))
    wrapper = torch.nn.parallel.DistributedDataParallel(hf.patch(copy.deepcopy(stock)))
    for kind in "labels", "logprobs":
        expected = {name: x.bfloat16() for name, x in mean_gradients(model, kind).items()}
        assert_same_gradients(gradients(wrapper.module, loss_on(wrapper, rank, kind)), expected)


def fsdp(rank, stock, patch_first):
    """With FP32 masters. The second way also gives the ends units of their own, and casts every result."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    whole, model = hf.patch(copy.deepcopy(stock)), copy.deepcopy(stock).float().train()
    model = hf.patch(model) if patch_first else model
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, None if patch_first else torch.bfloat16)
    ends = [] if patch_first else [model.model.embed_tokens, [model.model.norm, model.lm_head]]
    for unit in *model.model.layers, *ends, model:
        fully_shard(unit, mesh=dist.init_device_mesh("cpu", (2,)), mp_policy=policy)
    hf.patch(model).gradient_checkpointing_enable()

    ids, mask = batch("left", lengths=LENGTHS[rank])
    options = {"attention_mask": mask, "seeds": 0, "max_new_tokens": 4, "stop_tokens": list(range(97 * rank))}
    assert_same_bits(*(hf.generate(x, ids, **options).logprobs for x in (model, whole)))
    assert_same_bits(*(hf.logprobs(x, ids, attention_mask=mask).detach() for x in (model, whole)))
    for kind in "labels", "logprobs":
        model.zero_grad()  # which after the forward pass would reach only the gathered weights
        found = {name: x.full_tensor() for name, x in gradients(model, loss_on(model, rank, kind)).items()}
        if patch_first:
            assert_same_gradients(found, mean_gradients(whole, kind))
        else:  # the policy has rounded the gradient of the head's result
            assert distance(found, mean_gradients(whole, kind)) < 0.03


def fsdp_with_adapters(rank, stock):
    """PEFT's wrapper is the root. TRL asks each layer for what it adds to its weight."""
    from torch.distributed.fsdp import fully_shard

    options = {"target_modules": ["q_proj", "out_proj"]}
    whole, model = (hf.patch(adapted(copy.deepcopy(stock), **options).bfloat16(), adapters="merged") for _ in range(2))
    for unit in *model.get_base_model().model.layers, model:
        fully_shard(unit, mesh=dist.init_device_mesh("cpu", (2,)))
    ours, expected = (x.get_base_model().model.layers[1].self_attn.q_proj for x in (model, whole))
    assert_same_bits(ours.get_delta_weight("default").full_tensor(), expected.get_delta_weight("default"))
    found = {name: x.full_tensor() for name, x in gradients(model, loss_on(model, rank, "logprobs")).items()}
    assert_same_gradients(found, {name: x.bfloat16() for name, x in mean_gradients(whole, "logprobs").items()})
    ids, _ = batch("none")
    assert_same_bits(*(hf.generate(x, ids, seeds=0, max_new_tokens=2).logprobs for x in (model, whole)))
    fully_shard(whole.get_base_model().model.layers[0].mlp.experts, mesh=dist.init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match=r"unit inside a layer \(layers.0.mlp.experts"):
        whole(ids)


def work(rank, stock):
    store, timeout = f"file://{os.environ['STORE']}", datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timeout)
    ddp(rank, stock)
    fsdp(rank, stock, patch_first=True)
    fsdp(rank, stock, patch_first=False)
    fsdp_with_adapters(rank, stock)
    dist.destroy_process_group()


def main():
    """One process pays for the imports and forks the ranks."""
    import torch.distributed.fsdp  # noqa: F401

    losses.CHUNK, stock = 13, make("qwen3_next")
    hf.patch(copy.deepcopy(stock))
    ranks = [multiprocessing.get_context("fork").Process(target=work, args=(x, stock), daemon=True) for x in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    print([rank.exitcode for rank in ranks], flush=True)
    assert not any(rank.exitcode for rank in ranks)


def test_two_ranks_sample_as_one_does_and_get_the_mean_of_their_gradients(tmp_path):
    environment = {
        "STORE": tmp_path / "store",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": 1,
        "CUDA_VISIBLE_DEVICES": "",
    }
    assert run_python("from test_training_ranks import main; main()", **environment).endswith("[0, 0]")
