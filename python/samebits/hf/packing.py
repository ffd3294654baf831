"""Finds packed sequences, which would attend to each other. transformers looks only if there is no mask or cache."""

import torch

from samebits.hf.support import PACKED, refusal

_TEXT_AND_IMAGE_AXES = 4  # Qwen3.5's positions may have an axis for the text's order, before those of time and space


def check_mask_values(mask: torch.Tensor) -> None:
    """Some trainers number a row's sequences in its mask."""
    if mask.dtype != torch.bool:
        _refuse_if(((mask != 0) & (mask != 1)).any(), "an attention_mask with values other than 0 and 1")


def check_positions(positions: torch.Tensor, real: torch.Tensor | None, past: int) -> None:
    """Each real token must be further on than the one before it, and than those in the cache.

    Args:
        positions: `[B, S]`, or `[axes, B, S]`.
        real: `[B, past + S]`, false for padding.
        past: The columns in the cache.
    """
    if positions.ndim == 3 and len(positions) == _TEXT_AND_IMAGE_AXES:
        positions = positions[0]
    if positions.ndim not in (2, 3) or (positions.shape[-1] == 1 and not past):
        return
    if real is not None:
        positions = positions.to(real.device)

    restarts = positions[..., 1:] <= positions[..., :-1]
    if positions.ndim == 3:
        restarts = restarts.all(0)  # an image's tokens may stand still on some axes
    if real is not None:
        restarts = restarts & real[:, past + 1 :] & real[:, past:-1]
    found = restarts.any()
    if past and positions.ndim == 2:
        early = positions < past if real is None else (positions < real[:, :past].sum(1, keepdim=True)) & real[:, past:]
        found |= early.any()
    _refuse_if(found, "position_ids that restart")


def _refuse_if(found: torch.Tensor, sign: str) -> None:
    if found.is_cuda and torch.cuda.is_current_stream_capturing():  # the host can't look, so each replay does
        torch._assert_async(~found, str(refusal(PACKED.format(sign=sign))))
    elif found:
        raise refusal(PACKED.format(sign=sign))
