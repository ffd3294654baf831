"""transformers' masks, restated as a window and a range of real rows for each sequence."""

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from transformers import masking_utils

from samebits.hf.arguments import check_unused
from samebits.hf.support import STATIC_CACHE, refusal

Window = tuple[int | None, int | None]
Columns = tuple[torch.Tensor, torch.Tensor]  # where each row's real tokens begin and end

# These say how to build a mask's tensor, and not what it holds.
_HINTS = frozenset({"allow_is_bidirectional_skip", "allow_is_causal_skip", "config", "dtype", "use_vmap"})


@dataclass(frozen=True)
class Mask:
    """Built once a forward pass. It travels to the layers in place of a 4-D tensor."""

    q_length: int
    kv_length: int
    options: dict[str, Any]  # for `sb.attention`


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int,
    kv_offset: int,
    mask_function: Callable[..., Any],
    attention_mask: torch.Tensor | None,
    device: torch.device,
    local_size: int | None = None,
    **arguments: Any,
) -> Mask:
    """The offsets are those of the first query and the first cached key, in columns of `attention_mask`."""
    check_unused(arguments, _HINTS)
    window = _window(mask_function, local_size)
    columns = kv_offset + kv_length
    if window and (isinstance(q_offset, torch.Tensor) or q_offset + q_length != columns):
        raise refusal(STATIC_CACHE)

    real = None if attention_mask is None else real_columns(attention_mask, columns)
    # A diagonal needs the real queries. Without one they may be another sequence's, as in cross-attention.
    rows = attention_rows(real, q_offset if window else None, kv_offset, batch_size, device)
    return Mask(q_length, kv_length, {"window": window, **rows})


def attention_rows(
    real: Columns | None, q_offset: int | None, kv_offset: int, batch_size: int, device: torch.device
) -> dict[str, torch.Tensor]:
    """The options of `sb.attention` for queries and keys whose first rows are these columns."""
    if real is None:
        return {"kv_positions": torch.full((batch_size,), kv_offset, device=device)} if kv_offset else {}
    # Positions count from a sequence's first real token, so that neither padding nor trimming moves its tiles.
    options = {"kv_positions": (kv_offset - real[0]).clamp(min=0)}
    options["kv_starts"], options["kv_lens"] = _rows(*real, kv_offset)
    if q_offset is not None:
        options["q_starts"], options["q_lens"] = _rows(*real, q_offset)
    return options


def _window(mask_function: Callable[..., Any], size: int | None) -> Window | None:
    """Recognizes the function by how it was built. Sampling its values could miss a difference."""
    known: list[tuple[object, Window | None]] = [
        (masking_utils.causal_mask_function, (None, 0)),
        (masking_utils.bidirectional_mask_function, None),
    ]
    if size is not None:
        known += [
            (masking_utils.sliding_window_causal_mask_function(size), (size - 1, 0)),
            (masking_utils.sliding_window_bidirectional_mask_function(size), (size, size)),
        ]
    for function, window in known:
        if _recipe(mask_function) == _recipe(function):
            return window
    raise refusal("packed sequences (position_ids that skip or restart), chunked attention or a custom mask function")


def _recipe(value: object) -> object:
    """A closure's code and the values that it holds, in a form that compares."""
    if isinstance(value, FunctionType):
        return value.__code__, [_recipe(cell.cell_contents) for cell in value.__closure__ or ()]
    if isinstance(value, tuple):
        return [_recipe(item) for item in value]
    return value if isinstance(value, int) else object()


def real_columns(mask: torch.Tensor, columns: int) -> Columns:
    """Looking for holes waits for the device, once a pass."""
    if mask.ndim != 2 or mask.shape[1] < columns:
        raise refusal(f"an attention_mask of shape {list(mask.shape)}: it must be [batch, {columns}], cache included")
    mask = mask[:, :columns]
    seen = mask.cumsum(1)
    begin, count = (seen == 0).sum(1), seen[:, -1]
    if (~mask & (seen > 0) & (seen < count[:, None])).any():
        raise refusal("an attention_mask with a hole between real tokens; to generate, pad on the left")
    return begin, begin + count


def _rows(begin: torch.Tensor, end: torch.Tensor, offset: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The start and count of real rows in a tensor whose first row is column `offset`."""
    start = (begin - offset).clamp(min=0)
    return start, (end - offset).clamp(min=0) - start
