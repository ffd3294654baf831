"""One rank's weights. They are not parameters, so vLLM's loaders leave their layout to us.

The first load allocates them. Later ones write in place, because CUDA graphs hold their addresses.
"""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

import samebits as sb
from samebits import nn
from samebits.nn import published
from samebits.nn.schemes import Quantization
from samebits.nn.weights import bias_name
from samebits.vllm.hooks import refusal
from samebits.vllm.ranks import take_rows

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_EXPERT = re.compile(r"(.+\.experts)\.\d+\.")
_NOT_WEIGHTS = r"rotary_emb\.inv_freq$", r"^(model\.)?visual\.", r"^mtp\."


@dataclasses.dataclass
class Layout:
    """What transformers' model of this config holds.

    Attributes:
        tensors: Its state dict, on the meta device.
        formats: The matrices to quantize.
        transposed: Those that are stored as `[E, K, N]` in 16 bits.
        skipped: Patterns of a checkpoint's tensors that it leaves out.
    """

    tensors: Mapping[str, torch.Tensor]
    formats: Mapping[str, str]
    transposed: set[str]
    skipped: list[str]
    is_tied: bool


class Store:
    """`entries` is for `nn.Tensors`. Biases have entries of their own, also where a `Matrix` holds them."""

    def __init__(self, layout: Layout, quantization: Quantization, rows: Mapping[str, list[int]], device: Any) -> None:
        self._layout, self._quantization, self._rows, self._device = layout, quantization, rows, device
        self._skipped = re.compile("|".join((*_NOT_WEIGHTS, *layout.skipped)))
        self._waiting: dict[str, dict[str, torch.Tensor]] = {}  # the parts so far of a matrix that comes in several
        self._parts: dict[str, int] = {}  # how many each such matrix had in the checkpoint
        self.entries: dict[str, Any] = {}
        self.cache_scales: dict[str, torch.Tensor] = {}

    def load(self, pairs: Iterable[tuple[str, torch.Tensor]]) -> None:
        """The first call brings all weights. Later ones bring any, quantized as in the checkpoint or in 16 bits."""
        is_first, groups = not self.entries, dict[str, dict[str, torch.Tensor]]()
        for name, tensor in pairs:
            if self._quantization.has_cache_scales and published.CACHE_SCALE.search(name):
                self._put_cache_scale(name, tensor)
            elif not self._skipped.search(name):
                groups.setdefault(_group_of(name), {})[name] = tensor.detach()
        self._join_tied(groups)
        for group, tensors in groups.items():
            for name, tensor in tensors.items():
                if name in self._layout.tensors and _is_plain(tensor):
                    self._check_shape(name, tensor)
            if not is_first and group not in self._parts and not tensors.keys() <= self._layout.tensors.keys():
                raise refusal(f"the weight {min(tensors)}, which the model does not have")

        for group, tensors in groups.items():
            if is_first:
                self._parts[group] = len(tensors)
            self._load_group(group, tensors, is_first)
        if is_first:
            self._finish()

    def fill(self, generator: torch.Generator) -> None:
        """Random weights, for vLLM's dummy format. Its own are so small that they would hide any difference."""
        for name, like in self._layout.tensors.items():
            if not (name == _HEAD and self._layout.is_tied):
                x = torch.randn(like.shape, generator=generator, device=generator.device, dtype=like.dtype)
                form = (
                    published.placeholder(self._quantization, name, self._operand(name, like).shape)
                    if _is_matrix(name, like)
                    else None
                )
                self._put(name, x * 0.02 + name.endswith("norm.weight"), form)
        self._finish()

    def check_whole(self) -> None:
        for group in self._waiting:
            raise refusal(f"weights that are half updated: {group} lacks some of its tensors")

    def _join_tied(self, groups: dict[str, dict[str, torch.Tensor]]) -> None:
        if self._layout.is_tied and (head := groups.get("lm_head", {}).pop(_HEAD, None)) is not None:
            embedding = groups.setdefault(_group_of(_EMBEDDING), {}).setdefault(_EMBEDDING, head)
            if not torch.equal(embedding, head):
                raise refusal(f"a {_HEAD} that differs from the embedding to which the config ties it")

    def _load_group(self, group: str, tensors: dict[str, torch.Tensor], is_first: bool) -> None:
        if not is_first:
            for name in [name for name, x in tensors.items() if name in self._layout.tensors and _is_plain(x)]:
                self._put(name, tensors.pop(name))
            if not tensors:
                return
            tensors = self._waiting[group] = self._waiting.get(group, {}) | tensors
            if len(tensors) < self._parts_of(group, tensors):
                self._waiting[group] = {name: x.clone() for name, x in tensors.items()}  # the caller may reuse them
                return
        is_plain = not is_first and all(name.endswith(".weight") and _is_plain(x) for name, x in tensors.items())
        for name, entry in published.read(Quantization() if is_plain else self._quantization, tensors.items()):
            if not isinstance(entry, nn.Matrix):
                self._put(name, entry)
                continue
            if entry.bias is not None:
                self._put(_bias_of(name), entry.bias)
            self._put(name, entry.weight, entry if isinstance(entry.weight, sb.Quantized) else None)
        self._waiting.pop(group, None)

    def _parts_of(self, group: str, tensors: Mapping[str, torch.Tensor]) -> int:
        experts = self._layout.tensors.get(f"{group.replace('.block_sparse_moe.', '.mlp.')}.down_proj")
        if experts is not None and all(name.endswith(".weight") and _is_plain(x) for name, x in tensors.items()):
            return 3 * len(experts)
        return self._parts.get(group, 0) - sum(_is_bias(name) and name.startswith(group) for name in self.entries)

    def _check_shape(self, name: str, weight: Any) -> None:
        if (like := self._layout.tensors.get(name)) is None:
            raise refusal(f"the weight {name}, which the model does not have")
        shape = list((self._operand(name, like) if isinstance(weight, sb.Quantized) else like).shape)
        if list(weight.shape) != shape:
            raise refusal(f"a {name} of shape {list(weight.shape)} in place of {shape}")

    def _operand(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return x.mT if name in self._layout.transposed else x

    def _put(self, name: str, weight: Any, form: nn.Matrix | None = None) -> None:
        """`form` gives the formats, if the matrix is to be quantized. It is quantized whole, and then cut."""
        self._check_shape(name, weight)
        old = self.entries.get(name)
        form = form or (old if isinstance(old, nn.Matrix) else None)
        if isinstance(weight, torch.Tensor):
            weight = weight.to(self._layout.tensors[name].dtype)
            if format := self._layout.formats.get(name) or getattr(form and form.weight, "format", None):
                weight = sb.quantize(self._operand(name, weight.to(self._device)).contiguous(), format)
        weight = take_rows(weight, self._rows.get(name))
        if old is None:
            weight = _map(weight, lambda x: x.to(self._device, copy=True, memory_format=torch.contiguous_format))
            is_quantized = isinstance(weight, sb.Quantized)
            self.entries[name] = (form or nn.Matrix.of(weight))._replace(weight=weight) if is_quantized else weight
            return

        if isinstance(old, nn.Matrix) and form and form.input_scale != old.input_scale:
            raise refusal(f"a new input scale for {name}, which CUDA graphs hold as a constant")
        targets, sources = _arrays(getattr(old, "weight", old)), _arrays(weight)
        if len(targets) != len(sources) or any(
            x.numel() not in (1, y.numel()) for x, y in zip(sources, targets, strict=True)
        ):
            raise refusal(f"a {name} in another format than the one that was loaded first")
        for target, source in zip(targets, sources, strict=True):
            target.view(source.dtype).copy_(source.reshape(()) if source.numel() == 1 else source.reshape(target.shape))

    def _put_cache_scale(self, name: str, scale: torch.Tensor) -> None:
        key = re.sub(r"[kv]_proj\.", "", name).replace("model.language_model.", "model.")
        if scale.numel() != 1 or not 0 < float(scale) < float("inf"):
            raise refusal(f"a {name} that is not one positive number")
        self.cache_scales.setdefault(key, torch.empty((), dtype=torch.float32, device=self._device)).fill_(float(scale))

    def _finish(self) -> None:
        if self._layout.is_tied and _EMBEDDING in self.entries:
            rows = self._rows.get(_HEAD)
            self.entries[_HEAD] = self.entries[_EMBEDDING][slice(rows[0], rows[-1] + 1) if rows else slice(None)]
        if missing := self._layout.tensors.keys() - self.entries.keys():
            raise refusal(f"a checkpoint that lacks {min(missing)}")
        for name, entry in self.entries.items():
            if isinstance(entry, nn.Matrix):
                self.entries[name] = entry._replace(bias=self.entries.get(_bias_of(name)))

    def on_meta(self) -> dict[str, Any]:
        def meta(entry: Any) -> Any:
            if isinstance(entry, nn.Matrix):
                return entry._replace(weight=meta(entry.weight), bias=meta(entry.bias))
            return None if entry is None else _map(entry, lambda x: torch.empty_like(x, device="meta"))

        return {name: meta(entry) for name, entry in self.entries.items()}


def _group_of(name: str) -> str:
    """The module whose tensors are read together. All experts of a layer are one."""
    return expert[1] if (expert := _EXPERT.match(name)) else name.rpartition(".")[0]


def _bias_of(name: str) -> str:
    module, _, key = name.rpartition(".")
    return f"{module}.{bias_name(key)}"


def _is_bias(name: str) -> bool:
    return name.endswith((".bias", "_proj_bias"))


def _is_plain(x: torch.Tensor) -> bool:
    return x.is_floating_point() and x.itemsize > 1


def _is_matrix(name: str, x: torch.Tensor) -> bool:
    """Of those that checkpoints quantize."""
    return x.ndim > 1 and bool(re.search(r"_proj(_qkvz?|_z)?(\.weight)?$", name))


def _map(weight: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if not isinstance(weight, sb.Quantized):
        return function(weight)
    present = (name for name in ("data", "scale", "global_scale") if getattr(weight, name) is not None)
    arrays: dict[str, Any] = {name: function(getattr(weight, name)) for name in present}
    return dataclasses.replace(weight, **arrays)


def _arrays(weight: Any) -> list[torch.Tensor]:
    arrays = (weight.data, weight.scale, weight.global_scale) if isinstance(weight, sb.Quantized) else (weight,)
    return [x for x in arrays if x is not None]
