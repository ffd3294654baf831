"""Puts samebits into a model, keeps it there when the model changes, and takes it out again."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from samebits import runtime
from samebits.hf import conformance, lora, modules, sharding, weights
from samebits.hf.attention import attention
from samebits.hf.calls import Stack, run_stack
from samebits.hf.custody import Unsaveable, holds_sealed
from samebits.hf.head import run_head
from samebits.hf.listing import list_kernels
from samebits.hf.mask import make_mask
from samebits.hf.plan import HUB_KERNEL, Plan, check_type, is_stack, make_plan
from samebits.hf.replacement import Replacement, replace, stock_class
from samebits.hf.snapshot import Snapshot
from samebits.hf.support import IMPLEMENTATION, MEMBER, PartialPatchWarning, refusal
from samebits.hf.wrappers import unwrapped
from samebits.nn import Decoder
from samebits.nn.gradients import check_no_tangents

Model = TypeVar("Model", bound=nn.Module)
Gdn = Literal["recurrent", "chunked"]
Adapters = Literal["separate", "merged"]

# Without a mask function of the same name, transformers drops the padding mask silently.
AttentionInterface.register(IMPLEMENTATION, attention)
AttentionMaskInterface.register(IMPLEMENTATION, make_mask)

_RECORD = "_samebits_patch"


@dataclasses.dataclass(frozen=True)
class _Record:
    """Each `PreTrainedModel` in a patched model has one, since each can be called. It covers the modules of `_own`."""

    quantize: str | None
    gdn: Gdn
    strict: bool
    implementation: str  # of attention, before the patch
    adapters: Adapters = "separate"
    needs_autocast: bool = False
    left: tuple[str, ...] = ()
    stack: Stack | None = None
    snapshot: Snapshot = dataclasses.field(default_factory=Snapshot)


class PatchedModel(Replacement):
    """Surrounds a `PreTrainedModel`'s stock pass. A hook would not do: wrappers such as PEFT's call `forward`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()

        # Inductor would drop roundings between our operators.
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        @functools.wraps(cls.stock.forward)  # transformers' `generate` reads the signature
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if _RECORD not in vars(self):  # accelerate's wrapper holds on to this function after `unpatch`
                return cls.stock.forward(self, *args, **kwargs)
            record = _current_record(self)
            check_no_tangents()
            if record.stack is not None:
                if record.needs_autocast and not _is_autocast_to_bf16(self.device.type):
                    check_type("the model", torch.float32)
                with _without_autocast():
                    return run_stack(self, record.stack, cls.stock.forward, args, kwargs)
            with contextlib.nullcontext() if weights.MASTER in vars(self) else _without_autocast():
                if not record.left and (decoder := decoder_of(self)):
                    return run_head(self, decoder, cls.stock.forward, args, kwargs)
                return cls.stock.forward(self, *args, **kwargs)

        if "stock" in vars(cls):
            cls.forward = forward

    @property
    def hf_quantizer(self) -> Any:
        if any(map(weights.is_ours, self.modules())):
            return Unsaveable()
        if "hf_quantizer" not in vars(self):
            raise AttributeError("hf_quantizer")
        return vars(self)["hf_quantizer"]

    @hf_quantizer.setter
    def hf_quantizer(self, quantizer: Any) -> None:
        vars(self)["hf_quantizer"] = quantizer


def patch(
    model: Model,
    *,
    quantize: str | None = None,
    gdn: Gdn = "recurrent",
    strict: bool = True,
    adapters: Adapters = "separate",
) -> Model:
    """Replaces every operation whose bits can depend on the batch, the padding or the cache, and returns the model.

    It works in place, and copies no weight. A model that is refused stays as it was. Modules that join the model later
    are patched, or refused, in its next call.

    Args:
        model: In BF16 or FP16, or a checkpoint in block-scaled FP8. It may be in PEFT's wrapper. One in FP32 runs only
            under autocast to BF16, with the bits of its BF16 copy.
        quantize: A format of `Quantized`, to which the linear layers and experts are rounded for good.
        gdn: "chunked" runs prompts through `gdn_prefill`. That is faster, but scoring no longer has decoding's bits.
        strict: Refuses a model with modules that would stay on PyTorch. If false, a `PartialPatchWarning` names them,
            and the model's linear layers and attention are patched all the same.
        adapters: "merged" multiplies by each weight with its LoRA adapters merged in, as an engine does that is sent
            merged weights. "separate" adds the adapters' products to the base weight's, as PEFT does.
    """
    inner = unwrapped(model)
    if record := vars(inner).get(_RECORD):
        if quantize not in (None, record.quantize) or (gdn, adapters) != (record.gdn, record.adapters):
            raise refusal("a second patch with other options; call samebits.hf.unpatch(model) first")
        left = left_on_pytorch(inner)
        if strict:
            _refuse_left(left)
        return model
    before = inner.config._attn_implementation  # ours already, if the config comes from a patched model
    record = _Record(quantize, gdn, strict, "eager" if before == IMPLEMENTATION else before, adapters)
    plan = make_plan(inner, quantize, gdn, adapters=adapters)
    _check(inner, plan, record, known=[], advice="; strict=False patches the rest")
    _apply(inner, plan, record)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, also inside a wrapper, and returns the model.

    Quantized weights that PyTorch can't run return to 16 bits, rounded.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    parts = [part for part in _parts(model) if _RECORD in vars(part)]
    if not parts and any(isinstance(module, Replacement) for module in model.modules()):
        raise refusal(f"unpatching a {type(model).__name__} alone; pass the model that it belongs to")
    for module in filter(weights.is_sealed, model.modules()):
        for name in weights.names(module):
            weights.tensors(module, name)  # which refuses a tampered one while nothing has changed

    for part in parts:  # outer ones first: setting a config's implementation sets those inside it
        part.config._attn_implementation = vars(part).pop(_RECORD).implementation
        dtype = part.dtype
        for module in part.modules():
            weights.release(module, dtype)
            _restore(module)
    return model


def model_kernels(
    model: nn.Module, *, quantize: str | None = None, gdn: Gdn = "recurrent", arch: str | None = None
) -> list[runtime.Kernel]:
    """Every kernel that the model may run once patched, at any batch size and length. Its weights are not read.

    By default `arch` is that of the model's GPU, or `runtime.target().arch` if it is on none.
    """
    inner = unwrapped(model)
    if record := vars(inner).get(_RECORD):
        quantize, gdn = None, record.gdn  # its modules have their formats already
    plan = make_plan(inner, quantize, gdn)
    return sorted(list_kernels(inner, plan, gdn == "chunked", arch or _gpu_arch(inner) or runtime.target().arch))


def _gpu_arch(model: PreTrainedModel) -> str | None:
    return runtime.target(model.device.index).arch if model.device.type == "cuda" else None


def left_on_pytorch(model: PreTrainedModel) -> list[str]:
    """What keeps a patched model from the promise, as the model is now."""
    if _RECORD not in vars(model):
        raise ValueError("the model is not patched; call samebits.hf.patch(model) first")
    record = _current_record(model)
    inner = [part for part in _own(model) if isinstance(part, PreTrainedModel)] if record.stack is None else []
    return list(dict.fromkeys([*record.left, *(name for part in inner for name in left_on_pytorch(part))]))


def check_wholly_patched(model: PreTrainedModel) -> None:
    _refuse_left(left_on_pytorch(model))


def decoder_of(model: Any) -> Decoder | None:
    """The description of a patched language model. A change of its config has made both records current."""
    record = vars(model.base_model).get(_RECORD)
    return record.stack.decoder if record and record.stack and "lm_head" in model._modules else None


def adapters_of(model: PreTrainedModel) -> Adapters | None:
    """That option of its `patch`, or `None` for a stock model."""
    return vars(model)[_RECORD].adapters if _RECORD in vars(model) else None


def quantize_of(model: PreTrainedModel) -> str | None:
    """That option of its `patch`."""
    return vars(model)[_RECORD].quantize  # type: ignore[no-any-return]


def is_chunked(model: PreTrainedModel) -> bool:
    return bool(vars(model)[_RECORD].gdn == "chunked")


def _current_record(model: Any) -> _Record:
    """Plans again for a model that has changed, as `patch` would have, but quantizes nothing more."""
    record: _Record = vars(model)[_RECORD]
    if (implementation := model.config._attn_implementation) != IMPLEMENTATION:
        raise refusal(f"a switch to {implementation!r} attention while patched; call samebits.hf.unpatch(model) first")
    if record.snapshot.matches(model):
        return record
    plan = make_plan(model, None, record.gdn, is_root=False, adapters=record.adapters)
    known = [name for part in _parts(model) if _RECORD in vars(part) for name in vars(part)[_RECORD].left]
    _check(
        model,
        plan,
        record,
        known,
        "; they joined it after the patch, so remove them, or call samebits.hf.unpatch(model)",
    )
    _apply(model, plan, record)
    return vars(model)[_RECORD]  # type: ignore[no-any-return]


def _check(model: PreTrainedModel, plan: Plan, record: _Record, known: list[str], advice: str) -> None:
    """`known` is what the user has been warned of."""
    left = list(dict.fromkeys(plan.left.values()))
    if record.strict:
        _refuse_left(left, advice)
    # A model on the CPU must not start the driver, since a child that is forked afterwards could use no GPU.
    list_kernels(model, plan, record.gdn == "chunked", _gpu_arch(model) or runtime.DEFAULT_ARCH)
    for stack in plan.matches:
        conformance.check_miniature(stack, _patch_miniature)
    if new := [name for name in left if name not in known]:
        message = f"this model's results may still depend on the batch: {', '.join(new)} stay on PyTorch"
        warnings.warn(message, PartialPatchWarning, stacklevel=3)


def _patch_miniature(model: PreTrainedModel) -> None:
    _apply(model, make_plan(model, None, "recurrent"), _Record(None, "recurrent", False, "eager"))


def _apply(model: PreTrainedModel, plan: Plan, record: _Record) -> None:
    for module, format in plan.to_quantize.items():
        weights.quantize(module, format)
    for part in _parts(model):
        if getattr(part, "use_kernels", False):
            part.use_kernels = False  # or `train` and `eval` would fetch them again
    for module in model.modules():
        _restore(module)
        vars(module)[MEMBER] = True
        if vars(module).pop(HUB_KERNEL, None):
            del module.forward
    for module in plan.masters:
        vars(module)[weights.MASTER] = {}
    for module in plan.parts:
        vars(module)[modules.PART] = plan.parts[module]
    for module, replacement in plan.replacements.items():
        replace(module, replacement)
        if weights.format_of(module) and not weights.is_sealed(module):
            for name, tensors in {name: weights.tensors(module, name) for name in weights.names(module)}.items():
                weights.seal(module, name, tensors)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            replace(module, PatchedModel)
        elif module not in plan.replacements and holds_sealed(module):
            replace(module, Replacement)  # to refuse a bad cast or load before it reaches the first child

    before = {part: _implementation_before(part, record) for part in _parts(model)}
    for part, implementation in before.items():
        part.config._attn_implementation = IMPLEMENTATION
        own = list(_own(part))
        vars(part)[_RECORD] = dataclasses.replace(
            record,
            implementation=implementation,
            needs_autocast=part.dtype == torch.float32 and not sharding.is_sharded(part.modules()),
            left=tuple(dict.fromkeys(plan.left[module] for module in (part, *own) if module in plan.left)),
            stack=_stack(part, plan, record.gdn) if is_stack(part) else None,
            snapshot=Snapshot(part, own, plan.matches[part].watched if part in plan.matches else ()),
        )


def _restore(module: nn.Module) -> None:
    sharding.set_own_class(module, stock_class(module))
    for name in MEMBER, weights.MASTER, modules.PART:
        vars(module).pop(name, None)


def _implementation_before(part: PreTrainedModel, outer: _Record) -> str:
    if (implementation := part.config._attn_implementation) != IMPLEMENTATION:
        return str(implementation)
    return str(vars(part).get(_RECORD, outer).implementation)


def _stack(stack: nn.Module, plan: Plan, gdn: Gdn) -> Stack:
    match, inner = plan.matches.get(stack), dict(stack.named_modules())
    # Below these, only the modules that have parts of their own are called.
    roots = [stack] if stack in plan.whole else [module for module in inner.values() if module in plan.parts]
    uncalled = {module for root in roots for module in root.modules()} & (match.native if match else set())
    uncalled -= {stack, *plan.replacements}
    rates = [(module, rate) for module in inner.values() for rate in ("attention_dropout", "jitter_noise")]
    rates += [(x, "p") for x in inner.values() if isinstance(x, lora.Dropout) or x in uncalled]
    return Stack(
        decoder=match.decoder if match else None,
        whole=stack in plan.whole,
        causal=any(getattr(module, "is_causal", False) for module in inner.values()),
        chunked=gdn == "chunked",
        droppers=tuple((module, rate) for module, rate in rates if isinstance(vars(module).get(rate), float)),
        absorbed=tuple((name, x) for name, x in inner.items() if x in uncalled and not isinstance(x, nn.ModuleList)),
    )


def _parts(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _own(module: nn.Module) -> Iterator[nn.Module]:
    """The modules below it, down to and including the next models, which answer for their own."""
    for child in module.children():
        yield child
        if not isinstance(child, PreTrainedModel):
            yield from _own(child)


def _is_autocast_to_bf16(device: str) -> bool:
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16


def _without_autocast() -> contextlib.AbstractContextManager[Any]:
    """Our kernels keep the model's own type, so the operations between them must too."""
    stack = contextlib.ExitStack()
    for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack


def _refuse_left(left: list[str], advice: str = "") -> None:
    if left:
        raise refusal(f"equal bits for a model in which these stay on PyTorch: {', '.join(left)}{advice}")
