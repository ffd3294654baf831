"""Random operands for a workload, and their results in FP64."""

import itertools
import math
from typing import Any

import torch

import samebits as sb
from samebits.bench.workloads import Attention, Input

# A large call is checked on every 13th token. The step is a prime below any tile's height, so the sample has tokens of
# every tile, and at every place in a tile.
SAMPLE_STEP = 13
SAMPLE_FROM = 4096


def random_operand(spec: Input, generator: torch.Generator, mean: float = 0) -> Any:
    """Normal, with unit variance."""
    x = torch.empty(spec.shape, device=generator.device).normal_(mean, generator=generator)
    if spec.format is None:
        return x.bfloat16()
    if spec.format != "fp8_tensor":
        return sb.quantize(x, spec.format, axis=spec.axis)
    scale = x.abs().max() / torch.finfo(torch.float8_e4m3fn).max
    return sb.Quantized((x / scale).to(torch.float8_e4m3fn), scale, spec.format)


def values(operand: Any) -> torch.Tensor:
    """In FP64."""
    if not isinstance(operand, sb.Quantized):
        return torch.Tensor.double(operand)
    if operand.format == "fp8_tensor":
        return torch.Tensor.double(operand.data).mul_(operand.scale)
    return torch.Tensor.double(operand.dequantize())  # through FP32, which is far finer than any tolerance


def attention_options(work: Attention, device: str) -> dict[str, Any]:
    """The arguments of `sb.attention` after the operands. Pages lie in the pool in a random order."""

    def indices(entries: Any) -> torch.Tensor:
        return torch.as_tensor(entries, dtype=torch.int32, device=device)

    queries, keys = zip(*work.lengths, strict=True)
    options: dict[str, Any] = {"causal": work.causal}
    if work.softcap:
        options["softcap"] = work.softcap
    if work.packed:
        options |= {"q_offsets": indices([0, *itertools.accumulate(queries)]), "max_q_len": max(queries)}
    if work.page:
        ids = torch.randperm(sum(work.pages), generator=torch.Generator().manual_seed(0))
        table = torch.nn.utils.rnn.pad_sequence(list(ids.split(work.pages)), batch_first=True)  # type: ignore[no-untyped-call]
        options |= {"page_table": indices(table), "kv_lens": indices(keys)}
    elif work.packed:
        options["kv_offsets"] = indices([0, *itertools.accumulate(keys)])
    return options


def sampled_tokens(work: Attention) -> list[list[int]]:
    """The queries of each sequence that are compared with FP64. Every sequence's last is among them."""
    tokens = sum(queries for queries, _ in work.lengths)
    step = SAMPLE_STEP if tokens >= SAMPLE_FROM else 1
    return [
        sorted({*range(index % step, queries, step), queries - 1}) for index, (queries, _) in enumerate(work.lengths)
    ]


def attention_reference(
    work: Attention, operands: list[Any], page_table: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The sampled tokens' places among all tokens, and their results, one token a row."""
    q, k, v = map(values, operands)
    q = q.flatten(0, -3)
    places, results = [], []
    first_query = first_key = 0
    for index, ((queries, keys), sample) in enumerate(zip(work.lengths, sampled_tokens(work), strict=True)):
        if page_table is None:
            own_k, own_v = (x.flatten(0, -3)[first_key : first_key + keys] for x in (k, v))
        else:
            own_k, own_v = (x[page_table[index, : work.pages[index]]].flatten(0, 1)[:keys] for x in (k, v))
        rows = torch.tensor(sample, device=q.device)
        places.append(first_query + rows)
        results.append(_attend(work, q[places[-1]], own_k, own_v, diagonal=rows + keys - queries))
        first_query, first_key = first_query + queries, first_key + keys
    return torch.cat(places), torch.cat(results)


def _attend(work: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, diagonal: torch.Tensor) -> torch.Tensor:
    """One sequence. The axes are KV heads h, the query heads g of each, queries q, keys k and the dimension d."""
    logits = torch.einsum("qhgd,khd->hgqk", q.view(len(q), work.kv_heads, -1, work.dim) * work.dim**-0.5, k)
    if work.softcap:
        logits.div_(work.softcap).tanh_().mul_(work.softcap)
    if work.causal:
        logits.masked_fill_(torch.arange(len(k), device=k.device) > diagonal[:, None], -math.inf)
    return torch.einsum("hgqk,khd->qhgd", logits.softmax(-1), v).flatten(1)
