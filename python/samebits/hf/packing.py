"""Finds the sequences that share a row. transformers looks for them only if there is no mask and no cache."""

from collections.abc import Mapping
from typing import Any

import torch

from samebits.hf.support import refusal

# A collator that packs may say so in these too.
SIGNS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"
_TEXT_AND_IMAGE_AXES = 4  # Qwen3.5's positions may have an axis for the text's order, before those of time and space


def check_mask_values(mask: torch.Tensor) -> None:
    """Some trainers number a row's sequences in its mask."""
    if mask.dtype != torch.bool:
        what = "packed sequences that the attention_mask numbers; let their position_ids restart"
        refuse_if(((mask != 0) & (mask != 1)).any(), what)


def text_positions(positions: torch.Tensor) -> torch.Tensor:
    """`[B, S]`, from those that have a leading axis for time, height and width."""
    if positions.ndim != 3:
        return positions
    refuse_if((positions != positions[0]).any(), "position_ids whose axes differ, as an image's do")
    return positions[0]


def restarts(positions: torch.Tensor, real: torch.Tensor | None, past: int) -> torch.Tensor:
    """`[B, S]`: which real tokens are no further on than the real token before them, in their row or in the cache.

    Args:
        positions: `[B, S]`, or `[axes, B, S]`.
        real: `[B, past + S]`, false for padding.
        past: The columns in the cache.
    """
    if positions.ndim == 3 and len(positions) == _TEXT_AND_IMAGE_AXES:
        positions = positions[0]
    found = torch.nn.functional.pad(positions[..., 1:] <= positions[..., :-1], (1, 0))
    if positions.ndim == 3:
        found = found.all(0)  # an image's tokens may stand still on some axes
    if real is not None:
        found = found & real[:, past:] & real[:, past:].roll(1, 1)
    if past and positions.ndim == 2:
        found = found | (
            positions < past if real is None else (positions < real[:, :past].sum(1, True)) & real[:, past:]
        )
    return found


def check_restarts(positions: torch.Tensor, starts: torch.Tensor, real: torch.Tensor | None) -> None:
    """A position that merely repeats or steps back is within one sequence to the stock model, if there is a mask."""
    first = (positions if real is None else positions.where(real, positions.amax())).amin(1, keepdim=True)
    refuse_if((starts & (positions != first)).any(), "position_ids that repeat or fall without restarting")


def offsets_of(starts: torch.Tensor, real: torch.Tensor | None) -> torch.Tensor:
    """Those of the sequences that begin at `starts` or with a row, row by row. A run of padding is a sequence too."""
    starts = starts.clone() if real is None else starts | (real != real.roll(1, 1))
    starts[:, 0] = True
    return torch.nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel())


def check_signs(signs: Mapping[str, Any], offsets: torch.Tensor) -> None:
    """Offsets may repeat: TRL pads them to a fixed length with empty sequences."""
    for name, given in signs.items():
        if name.startswith("max_length"):
            continue
        found = given.to(offsets.device)
        if name == "seq_idx":
            found = offsets_of(found != found.roll(1, 1), None)
        if found.unique_consecutive().tolist() != offsets.tolist():
            raise refusal(f"packed sequences that {name} and position_ids cut differently; let position_ids restart")


def holds(found: torch.Tensor, what: str) -> bool:
    """Reads a flag. While a CUDA graph is captured the host can't, so each replay fails with `what` if it is true."""
    if found.is_cuda and torch.cuda.is_current_stream_capturing():
        torch._assert_async(~found, str(refusal(what)))
        return False
    return bool(found)


def refuse_if(found: torch.Tensor, what: str) -> None:
    if holds(found, what):
        raise refusal(what)
