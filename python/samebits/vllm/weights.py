"""One rank's weights. They are not parameters, so vLLM's loaders leave their layout to us.

The first load allocates them. Later ones write in place, because CUDA graphs hold their addresses.
"""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sized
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
_LAYER = re.compile(r"model\.layers\.\d+\.")
_MATRICES = "weight", "down_proj"  # what a linear layer has, and what experts have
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
        self._layers = {found[0] for found in map(_LAYER.match, layout.tensors) if found}
        self._skipped = re.compile("|".join((*_NOT_WEIGHTS, *layout.skipped)))
        self._waiting: dict[str, dict[str, torch.Tensor]] = {}  # the parts so far of a matrix that comes in several
        self._formats = dict(layout.formats)  # of each quantized matrix before it is cut
        self._tied_from: str | None = None  # the one of the tied pair that was written last, since the last step
        self.entries: dict[str, Any] = {}
        self.cache_scales: dict[str, torch.Tensor] = {}

    def load(self, pairs: Iterable[tuple[str, torch.Tensor]]) -> None:
        """The first call brings all weights. Later ones bring any, quantized as in the checkpoint or in 16 bits.

        A list of updates is checked before any is written. A generator's are written as they come, since it may reuse
        its buffers.
        """
        wanted = (pair for pair in pairs if not self._is_skipped(pair[0]))
        if not self.entries:
            return self._load_first(dict(wanted))
        for name, tensor in (
            list(map(self._checked, wanted)) if isinstance(pairs, Sized) else map(self._checked, wanted)
        ):
            self._update(name, tensor.detach())

    def fill(self, generator: torch.Generator) -> None:
        """Random weights, for vLLM's dummy format. Its own are so small that they would hide any difference."""
        for name, like in self._layout.tensors.items():
            if not (name == _HEAD and self._layout.is_tied):
                x = torch.empty_like(like, device=generator.device)
                x.normal_(float(name.endswith("norm.weight")), 0.02, generator=generator)
                form = (
                    published.placeholder(self._quantization, name, self._operand(name, like).shape)
                    if _is_matrix(name, like)
                    else None
                )
                self._put(name, x, form)
        self._finish()

    def check_whole(self) -> None:
        """Before each step."""
        self._tied_from = None
        for group in self._waiting:
            raise refusal(f"weights that are half updated: {group} lacks some of its tensors")

    def _is_skipped(self, name: str) -> bool:
        """A family's patterns name the extra layers of some checkpoints, which are real layers in others."""
        layer = _LAYER.match(published.model_name(name))
        return bool(self._skipped.search(name)) and not (layer and layer[0] in self._layers and "inv_freq" not in name)

    def _is_cache_scale(self, name: str) -> bool:
        return self._quantization.has_cache_scales and bool(published.CACHE_SCALE.search(name))

    def _load_first(self, tensors: dict[str, torch.Tensor]) -> None:
        for name in list(filter(self._is_cache_scale, tensors)):
            self._put_cache_scale(name, tensors.pop(name))
        head = tensors.pop(_HEAD, None) if self._layout.is_tied else None
        self._put_all(published.read(self._quantization, tensors.items()))
        if head is not None:
            self._tied_from = _EMBEDDING if _EMBEDDING in self.entries else None
            self._put_tied(_HEAD, head)
        self._tied_from = None
        self._finish()

    def _checked(self, pair: tuple[str, torch.Tensor]) -> tuple[str, torch.Tensor]:
        name, group = published.model_name(pair[0]), published.model_name(_group_of(pair[0]))
        if name in self._layout.tensors and _is_plain(pair[1]):
            self._check_shape(name, pair[1])
        elif not self._is_cache_scale(name) and not any(f"{group}.{x}" in self._layout.tensors for x in _MATRICES):
            raise refusal(f"the weight {pair[0]}, which the model does not have")
        return pair

    def _update(self, name: str, tensor: torch.Tensor) -> None:
        ours = published.model_name(name)
        if self._is_cache_scale(name):
            self._put_cache_scale(name, tensor)
        elif self._layout.is_tied and ours in (_HEAD, _EMBEDDING):
            self._put_tied(ours, tensor)
        elif ours in self._layout.tensors and _is_plain(tensor):
            self._put(ours, tensor)
        else:
            self._put_part(name, tensor)

    def _put_tied(self, name: str, tensor: torch.Tensor) -> None:
        if self._tied_from in (None, name):
            self._put(_EMBEDDING, tensor)
            self._tied_from = name
            return
        held, self._tied_from = self.entries[_EMBEDDING], None
        if not torch.equal(held, tensor.to(held)):
            raise refusal(f"a {_HEAD} that differs from the embedding to which the config ties it")

    def _put_part(self, name: str, tensor: torch.Tensor) -> None:
        """One expert's projection, or a quantized matrix's elements or scales."""
        group = _group_of(name)
        parts = self._waiting.setdefault(group, {})
        parts[name] = tensor.clone()
        if _EXPERT.match(name):
            projections = 3 * len(self._layout.tensors[f"{published.model_name(group)}.down_proj"])
            if len(parts) < projections or len({each.rpartition(".")[0] for each in parts}) < projections:
                return
        is_plain = all(each.endswith(".weight") and _is_plain(x) for each, x in parts.items())
        try:
            self._put_all(list(published.read(Quantization() if is_plain else self._quantization, parts.items())))
        except published.IncompleteError:
            return
        except ValueError:
            del self._waiting[group]
            raise
        del self._waiting[group]

    def _put_all(self, entries: Iterable[tuple[str, Any]]) -> None:
        for name, entry in entries:
            if not isinstance(entry, nn.Matrix):
                self._put(name, entry)
                continue
            if entry.bias is not None:
                self._put(_bias_of(name), entry.bias)
            self._put(name, entry.weight, entry if isinstance(entry.weight, sb.Quantized) else None)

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
        if form and old is None:
            self._formats.setdefault(name, getattr(form.weight, "format", ""))
        if isinstance(weight, torch.Tensor):
            weight = weight.to(self._layout.tensors[name].dtype)
            if format := self._formats.get(name):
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
