"""`route` against FP64, with ties and NaN, and on bad input."""

import pytest
import torch

import samebits as sb
from samebits import reference
from support import BF16, assert_same_bits, assert_within, laid_out, normal

SIGMOID = {"scoring": "sigmoid", "scale": 2.5}
ROUTERS = {
    "mixtral": (8, 2, {}),
    "olmoe": (64, 8, {"normalize": False}),
    "qwen3_next": (512, 10, {}),
    "largest": (1024, 32, {"normalize": False}),
    "one": (1, 1, {}),
    "glm4": (160, 8, SIGMOID),
    "grouped": (256, 8, SIGMOID | {"groups": 8, "top_groups": 4}),
    "odd_groups": (33, 6, SIGMOID | {"groups": 11, "top_groups": 2, "normalize": False}),
}
each_router = pytest.mark.parametrize(("experts", "k", "options"), ROUTERS.values(), ids=ROUTERS)


def example_calls(new, rows):
    logits = {"logits": new(rows, 12), "k": 3, "index_dtype": "int32"}
    return {"route": logits, "route grouped": logits | SIGMOID | {"bias": new(12), "groups": 3, "top_groups": 2}}


def with_bias(options, experts, device):
    return options | {"bias": 0.1 * normal((experts,), device, 1)} if "scoring" in options else options


@pytest.mark.sanitize
@each_router
def test_it_chooses_and_weighs_as_fp64_does(experts, k, options, device):
    logits, options = 2 * normal((70, experts), device, 0), with_bias(options, experts, device)
    (weights, ids), (exact, exact_ids) = sb.route(logits, k, **options), reference.route(logits, k, **options)
    assert_same_bits(ids, exact_ids)
    assert_within(weights, exact, 1e-6 * exact)


@each_router
def test_a_token_has_the_cpus_bits_in_any_batch_and_layout(experts, k, options, device):
    logits = normal((700, experts), "cpu", 0).to(BF16).float()  # with many ties
    logits[0], logits[1, -1], logits[2, 0], logits[3], logits[4, ::2] = 0, torch.nan, torch.inf, -torch.inf, -0.0
    alone = [sb.route(row[None], k, **with_bias(options, experts, "cpu")) for row in logits[:20]]
    given = laid_out(logits.to(device), "transposed")
    batch = sb.route(given, k, **with_bias(options, experts, device), tuning=sb.Tuning(max_sms=2))
    assert_same_bits(tuple(x[:20] for x in batch), tuple(map(torch.cat, zip(*alone, strict=True))))
    assert all(len(set(row)) == k and 0 <= min(row) <= max(row) < experts for row in batch[1].tolist())


def test_ties_go_to_the_lowest_index_and_nan_stays(device):
    weights, ids = sb.route(torch.tensor([[1, 2, 1, 2.0], [0, 0, torch.nan, 0]], device=device), 3)
    assert ids.tolist() == [[1, 3, 0], [2, 0, 1]]
    assert weights[1].isnan().all()


@pytest.mark.parametrize(
    ("shape", "k", "options", "message"),
    [
        ((2, 8), 9, {}, "k is 9"),
        ((2, 8), 0, {}, "k is 0"),
        ((2, 64), 33, {}, "from 1 to 32"),
        ((2, 1025), 1, {}, "E from 1 to 1024"),
        ((8,), 1, {}, "logits has shape"),
        ((2, 8), 1, {"scoring": "relu"}, "scoring"),
        ((2, 8), 1, {"bias": torch.zeros(8)}, "only sigmoid"),
        ((2, 8), 1, SIGMOID | {"bias": torch.zeros(7)}, "bias"),
        ((2, 8), 1, SIGMOID | {"groups": 3}, "groups is 3"),
        ((2, 8), 3, SIGMOID | {"groups": 4}, "k is 3"),
        ((2, 8), 1, SIGMOID | {"groups": 2, "top_groups": 3}, "top_groups is 3"),
    ],
)
def test_bad_input_is_named(shape, k, options, message):
    with pytest.raises(ValueError, match=message):
        sb.route(torch.zeros(shape), k, **options)
