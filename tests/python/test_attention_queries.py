"""What `runtime` says of an attention call ahead of time."""

import pytest

from samebits import runtime

DENSE, PACKED, POOL = (2, 64, 4, 128), (100, 4, 128), (50, 16, 2, 128)
FP8 = "float8_e4m3fn"


def test_kernels_follow_the_types_and_not_the_sizes():
    def kernels(q, pool, sequences, max_pages, **types):
        return runtime.attention_kernels(q, pool, pool, "bfloat16", sequences=sequences, max_pages=max_pages, **types)

    small = kernels(PACKED, POOL, 3, 7)
    assert small == kernels((9000, 4, 128), (70_000, 16, 2, 128), 500, 4096)
    assert small != kernels(PACKED, POOL, 3, 7, k_dtype=FP8, v_dtype=FP8)


def test_mxfp8_needs_the_bf16_kernels_and_room_for_its_copies():
    shapes, elements = (DENSE,) * 3, 2 * 64 * 4 * 128
    assert set(runtime.attention_kernels(*shapes, FP8, mxfp8=True)) > set(
        runtime.attention_kernels(*shapes, "bfloat16")
    )
    plain = runtime.attention_workspace_bytes(*shapes, "bfloat16")
    assert runtime.attention_workspace_bytes(*shapes, FP8, mxfp8=True) == plain + 3 * 2 * elements
    cache_only = runtime.attention_workspace_bytes(*shapes, "bfloat16", k_dtype=FP8, v_dtype=FP8, mxfp8=True)
    assert cache_only == plain + 2 * 2 * elements


@pytest.mark.parametrize(
    ("q", "k", "options", "message"),
    [
        (PACKED, PACKED, {}, "sequences is None"),
        (DENSE, DENSE, {"sequences": 3}, "sequences is 3"),
        (DENSE, POOL, {}, "same batch"),
        (DENSE, POOL, {"max_pages": -1}, "page_table has shape"),
        (DENSE, DENSE, {"softcap": 0.0}, "softcap is 0"),
    ],
)
def test_a_bad_description_is_refused(q, k, options, message):
    with pytest.raises(ValueError, match=message):
        runtime.attention_workspace_bytes(q, k, k, "bfloat16", **options)
