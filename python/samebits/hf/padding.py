"""Makes padding invisible to positions and to recurrent layers. mask.py does it for attention."""

import torch


def positions(real: torch.Tensor, past: int) -> torch.Tensor:
    """Those of the columns from `past` on, counted from a request's first real token. The stock model counts all."""
    return (real.cumsum(1)[:, past:] - 1).clamp(min=0)


def sequences(real: torch.Tensor) -> dict[str, torch.Tensor]:
    """The batch as one packed row, in which the padding between two requests is a sequence that has no slot."""
    requests, seen = torch.arange(len(real), device=real.device), real.cumsum(1)
    begin = requests * real.shape[1] + (seen == 0).sum(1)
    return {
        "offsets": torch.stack((begin, begin + seen[:, -1]), 1).flatten(),
        "slots": torch.stack((requests, -1 - requests), 1).flatten()[:-1],
    }
