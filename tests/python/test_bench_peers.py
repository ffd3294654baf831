"""The benchmark's calls of peers that need a GPU, against stand-ins that follow those peers' documentation."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from samebits.bench import contest
from samebits.bench.contest import Contest
from samebits.bench.workloads import GROUPS, Gemm, decode, prefill
from samebits.bench.workloads.attention_peers import sdpa


def stand_in_for_deepgemm():
    def dequantized(pair, rows):
        data, scales = pair
        spread = scales.repeat_interleave(rows, -2).repeat_interleave(128, -1)
        return data.float() * spread[..., : data.shape[-2], : data.shape[-1]]

    def grouped(a, b, out, layout):
        assert len(layout) % 8 == 0
        assert all(len(set(block) - {-1}) == 1 for block in layout.view(-1, 8).tolist())
        out.copy_(torch.einsum("mk,mnk->mn", dequantized(a, 1), dequantized(b, 128)[layout.long()]))

    return SimpleNamespace(
        get_mn_major_tma_aligned_tensor=lambda scales: scales.T.contiguous().T,
        get_mk_alignment_for_contiguous_layout=lambda: 8,
        bf16_gemm_nt=lambda a, b, out, compiled_dims: out.copy_(a @ b.T),
        fp8_gemm_nt=lambda a, b, out, compiled_dims: out.copy_(dequantized(a, 1) @ dequantized(b, 128).T),
        m_grouped_fp8_gemm_nt_contiguous=grouped,
    )


def stand_in_for_fa3(q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, *, causal, fa_version, **more):
    assert (fa_version, int(cu_seqlens_q.diff().max())) == (3, max_seqlen_q)
    outs = []
    for index, rows in enumerate(q.float().split(cu_seqlens_q.diff().tolist())):
        if "block_table" in more:
            pages, length = more["block_table"][index].long(), more["seqused_k"][index]
            own = [x.float()[pages].flatten(0, 1)[:length] for x in (k, v)]
        else:
            own = [x.float()[slice(*more["cu_seqlens_k"][index : index + 2])] for x in (k, v)]
        assert len(own[0]) <= max_seqlen_k
        scales = (more[f"{name}_descale"][index, 0] if "q_descale" in more else 1 for name in "qkv")
        operands = ((x * scale)[None] for x, scale in zip((rows, *own), scales, strict=True))
        outs.append(sdpa("MATH", *operands, causal=causal)[0])
    return torch.cat(outs)


@pytest.mark.parametrize(
    ("workload", "peer"),
    [
        *((Gemm(5, 256, 256, fp8=fp8, blocks=fp8), "DeepGEMM") for fp8 in (False, True)),
        (replace(GROUPS["grouped-fp8-block"].rows[0], experts=9, rows=20, n=128, k=256), "DeepGEMM"),
        *((prefill(2, 4, 2, 24, 64, causal=True, formats=formats), "FA3") for formats in ("BF16", "FP8")),
        (decode(3, 4, 2, 40, 64, page=16, formats="FP8"), "FA3"),
        (prefill(2, 4, 2, 24, 64, causal=True), "FA2"),
    ],
    ids=str,
)
def test_a_peer_gets_our_operands_in_its_own_form(workload, peer, monkeypatch):
    monkeypatch.setattr(contest, "INPUT_BYTES", 1)
    monkeypatch.setitem(sys.modules, "deep_gemm", stand_in_for_deepgemm())
    interface = SimpleNamespace(flash_attn_varlen_func=stand_in_for_fa3)
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn.flash_attn_interface", interface)
    (leg,) = Contest(workload, "cpu").peers()[peer]
    assert leg.contest.error(leg.contestant, leg.finish) < 0.01
