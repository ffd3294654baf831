"""Files of recorded rollouts, which `samebits verify` checks. See docs/verify.md. Nothing here needs PyTorch."""

from samebits.rollouts.files import read, write
from samebits.rollouts.record import Header, Rollout

__all__ = ["Header", "Rollout", "read", "write"]
