"""Whole models with random weights, patched beside stock. Both run on the same tensors."""

from __future__ import annotations

import copy
import functools
import gc
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from samebits import runtime
from samebits.bench.lazy import torch
from samebits.bench.operands import Input
from samebits.bench.workloads.base import Group, Peer, Target, Workload

STOCK = "stock"


@dataclass(frozen=True)
class Shape:
    name: str
    family: str
    settings: Mapping[str, Any] = field(compare=False)

    def without_weights(self) -> Any:
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(self.family, **copy.deepcopy(self.settings))
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
        return model.eval().requires_grad_(False)

    def twins(self, gdn: Any, device: str) -> tuple[Any, Any]:
        """The patched model and the stock one."""
        from samebits import hf

        gc.collect()  # an earlier row's model may still hold the memory
        stock = self.without_weights().to_empty(device=device)
        with torch.random.fork_rng(devices=[] if device == "cpu" else [device]):
            torch.manual_seed(0)
            stock.initialize_weights()
            # With the default, tiny embeddings, rounding changes the routing and the stock model disagrees with itself.
            stock.get_input_embeddings().weight.normal_()
        ours = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
        return hf.patch(ours, gdn=gdn), stock


@dataclass(frozen=True)
class Prefill(Workload):
    """A prompt, up to its last token's logits. Eager, since in a graph the stock model builds a mask and slows down."""

    shape: Shape
    tokens: int
    batch: int = 1
    gdn: Literal["recurrent", "chunked"] = "recurrent"

    most_sets = 1
    captured = False

    @property
    def name(self) -> str:
        return f"{self.shape.name}, prefill of {self.tokens}" + (", chunked" if self.gdn == "chunked" else "")

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (Input((self.batch, self.tokens), element="int64"),)

    @property
    def input_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.shape.without_weights().parameters())

    @property
    def kernels(self) -> list[runtime.Kernel]:
        from samebits import hf

        return hf.model_kernels(self.shape.without_weights(), gdn=self.gdn)

    @property
    def tolerance(self) -> float:
        """Of the distance between two runs in BF16, which random weights and routers magnify."""
        return 0.15

    def operands(self, generator: torch.Generator) -> list[Any]:
        vocabulary, (shape, *_) = self.shape.settings["vocab_size"], self.inputs[0]
        return [torch.randint(vocabulary, shape, generator=generator, device=generator.device)]

    def options(self, device: str) -> dict[str, Any]:
        ours, stock = self.shape.twins(self.gdn, device)
        return {"call": functools.partial(_last_logits, ours), "stock": stock}

    def run(self, *operands: Any, **options: Any) -> Any:
        return options["call"](*operands)

    def reference(self, operands: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """The stock model's. One in FP64 would not fit beside it."""
        return _last_logits(options["stock"], *operands).double()

    def error(self, out: Any, reference: Any) -> float:
        """Over the batch: a router's near tie may send one token elsewhere."""
        return float((out.double() - reference).norm() / reference.norm())

    @property
    def peers(self) -> Mapping[str, Peer]:
        return {STOCK: Peer(forward, prepare=self._prepare_stock, captured=self.captured)}

    def _prepare_stock(self, ids: torch.Tensor, *, call: Any, stock: Any) -> Sequence[Any]:
        if ids.is_cuda and "linear_attention" in getattr(stock.config, "layer_types", ()):
            importlib.import_module("fla")  # or transformers would quietly take its slow path
        return self._stock_call(stock), ids

    def _stock_call(self, stock: Any) -> Callable[[torch.Tensor], Any]:
        return functools.partial(_last_logits, stock)


@dataclass(frozen=True)
class Decode(Prefill):
    """The last of `tokens` for each request, over a preallocated cache of the others: ours, or a `StaticCache`."""

    captured = True

    @property
    def name(self) -> str:
        return f"{self.shape.name}, decode of {self.batch} at {self.tokens}"

    def options(self, device: str) -> dict[str, Any]:
        ours, stock = self.shape.twins(self.gdn, device)
        return {"call": _OurStep(ours), "stock": stock}

    def _stock_call(self, stock: Any) -> Callable[[torch.Tensor], Any]:
        return _StockStep(stock)


@dataclass(frozen=True)
class Score(Prefill):
    """Every token's log-probability, as `samebits verify` computes it on the CPU."""

    floor, goal = 30, 60  # tokens a second and core

    @property
    def name(self) -> str:
        return f"{self.shape.name}, scoring {self.tokens} tokens"

    @property
    def multiply_adds(self) -> int:
        """Of the linear layers and of causal attention."""
        model = self.shape.without_weights()
        linear = sum(each.weight.numel() for each in model.modules() if isinstance(each, torch.nn.Linear))
        return int(self.tokens * (linear + model.config.num_hidden_layers * model.config.hidden_size * self.tokens))

    def options(self, device: str) -> dict[str, Any]:
        from samebits import hf

        return {"call": functools.partial(hf.score, self.shape.twins(self.gdn, device)[0])}


class _OurStep:
    """Its first call also fills the cache. Later ones repeat the step, and move only a recurrent state on."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._decoder: Any = None

    def __call__(self, ids: torch.Tensor) -> Any:
        from samebits.hf.decoding import Decoder

        if self._decoder is None:
            self._decoder = Decoder(self._model, ids[:, :-1], torch.ones_like(ids[:, :-1]), steps=1)
        return self._decoder.logits(ids[:, -1])


class _StockStep:
    """Likewise."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: Any = None

    def __call__(self, ids: torch.Tensor) -> Any:
        from transformers import StaticCache

        if self._cache is None:
            self._cache = StaticCache(self._model.config, max_cache_len=ids.shape[1])
            _last_logits(self._model, ids[:, :-1], past_key_values=self._cache)
        logits = _last_logits(self._model, ids[:, -1:], past_key_values=self._cache)
        torch._foreach_sub_([each.cumulative_length for each in self._cache.layers if hasattr(each, "keys")], 1)
        return logits


def _last_logits(model: Any, ids: torch.Tensor, **inputs: Any) -> Any:
    with torch.no_grad():
        return model(ids, logits_to_keep=1, **inputs).logits[:, 0]


def forward(module: Callable[..., Any], *operands: Any) -> Any:
    return module(*operands)


LLAMA = Shape(
    "Llama-3-8B",
    "llama",
    {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    },
)
SMOLLM2 = Shape(
    "SmolLM2-135M",
    "llama",
    {
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
    },
)
# The config's defaults are Qwen3-Next-80B's.
QWEN3_NEXT = Shape("8 layers of Qwen3-Next", "qwen3_next", {"vocab_size": 151936, "num_hidden_layers": 8})

_ROWS = (
    Prefill(LLAMA, 8192),
    Decode(LLAMA, 256),
    Decode(LLAMA, 512, batch=32),
    Prefill(QWEN3_NEXT, 8192),
    Prefill(QWEN3_NEXT, 8192, gdn="chunked"),
    Decode(QWEN3_NEXT, 512, batch=32),
)
GROUPS = {
    "models": Group(
        "Patched models, BF16",
        _ROWS,
        Target(1.0, (STOCK,)),
        Target(1.3, (STOCK,)),
        peak_memory=Target(1.05, (STOCK,)),
        cpu_rows=(Score(SMOLLM2, 512),),
    )
}
