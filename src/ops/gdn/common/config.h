// What the GPU back ends share, on the host and in their kernels. backward/config.h has more for `gdn_backward`.
#pragma once

#include "device/core/layout.h"
#include "ops/gdn/common/items.h"
#include "ops/gdn/spec.h"

namespace samebits::ops::gdn {

/// The shared memory that a block may have on every GPU.
inline constexpr int least_shared_bytes = 99 * 1024;

/// A *slice* is 64 rows of a head's state, and so 64 columns of its v.
inline constexpr int slice_rows = core::warpgroup_rows;

/// 64 × 64 elements of either 16-bit type: a panel of any tile here.
inline constexpr core::TileShape square = {DType::bf16, chunk_tokens, 64};

/// What the solver leaves for the sweep, for one chunk and value head: two lower triangles, and factors. G is the
/// running sum of the log decay, and each factor includes the inverse norm of its token's k or q.
///
/// The triangles lie as wgmma and ldmatrix read them without a swizzle: in steps of 16 columns, and within a step each
/// 8 rows have two quarters of 8 × 8 of one triangle, and then of the other. In the workspace a step starts at the
/// diagonal. In Hopper's shared memory it is whole, and what lies above the diagonal stays 0.
struct Record {
  static constexpr int quarter_bytes = 128;
  static constexpr int row_pitch = 4 * quarter_bytes;
  static constexpr int solver = 0;                  // (I + L)⁻¹ · diag(beta)
  static constexpr int scores = 2 * quarter_bytes;  // exp(Gi − Gj) · qi·kj for j ≤ i

  static constexpr int factor_bytes = 4 * chunk_tokens;
  static constexpr int key_factors = 0;                       // exp(Gi)
  static constexpr int query_factors = factor_bytes;          // exp(Gi)
  static constexpr int carry_factors = 2 * factor_bytes;      // exp(G64 − Gi)
  static constexpr int decay = 3 * factor_bytes;              // exp(G64), repeated to the end of a line
  static constexpr int progress = decay + quarter_bytes - 4;  // but for this word, which holds a `Progress`

  // The offset of a block of 16 × 16: in shared memory, and in the workspace.
  static constexpr int whole_offset(int row, int column) { return (column * chunk_steps + row) * 2 * row_pitch; }
  static constexpr int packed_offset(int row, int column) {
    return whole_offset(row - column * (column + 1) / 2, column);
  }

  static constexpr int whole_factors = chunk_steps * chunk_steps * 2 * row_pitch;
  static constexpr int packed_factors = chunk_steps * (chunk_steps + 1) * row_pitch;
  static constexpr int bytes = packed_factors + decay + quarter_bytes;
  static constexpr int room = round_up(whole_factors + decay + quarter_bytes, 1024);
};

/// A team of warps works out the records of one chunk, for the value heads of one key head.
struct Team {
  DType input = DType::bf16;
  u8 key_steps = 8;  // of 16

  static constexpr int heads = 4;   // the most that a team has, with a warp each
  static constexpr int warps = 12;  // the most that an SM has registers for
  static constexpr int warp_bytes = 4 * Record::factor_bytes;

  SB_CONSTEVAL core::TileShape key_tile() const { return {input, chunk_tokens, 16 * key_steps}; }

  /// Offsets in a team's share of shared memory. Its tiles of q and k come first.
  struct Layout {
    int factors;
    int barriers;  // of a load by TMA
    int bytes;
  };
  SB_CONSTEVAL Layout shared() const {
    Allocator team(2 * key_tile().bytes());
    return {team.take(heads * warp_bytes), team.take(core::ring_barrier_bytes(1)), round_up(team.end(), 1024)};
  }
};

/// A `Source` is what a back end loads tiles from: a tensor map, or a view whose rows are aligned to 16 bytes.
template <class Source>
struct PrefillParamsOf {
  Source q;
  Source k;
  Source v;
  Operands operands;
  u8* records = nullptr;  // [tiles of `chunk_tokens`, HV]
  Items items;  // tiles, key heads, and groups of their value heads; or spans, value heads, and slices of their rows
  bool aligned = false;     // every row of the output starts on a multiple of 16 bytes
  bool overlapped = false;  // on Hopper, the kernels run side by side, and the second waits for each record

  [[nodiscard]] constexpr u8* record(i64 tile, int head) const {
    return records + (tile * operands.heads() + head) * Record::bytes;
  }

  [[nodiscard]] constexpr void* progress(i64 tile, int head) const {
    return record(tile, head) + Record::packed_factors + Record::progress;
  }
};

}  // namespace samebits::ops::gdn
