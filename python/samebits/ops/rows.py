"""What the derivatives of the row operators share."""

from samebits._frameworks import Array


def with_dense_rows(grad: Array) -> Array:
    """Autograd gives a gradient any strides. A copy is made only of one that a row operator might refuse."""
    return grad if grad.stride(-1) == 1 and grad.ndim <= 4 else grad.contiguous()
