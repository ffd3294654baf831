// The ring of a GEMM's operands, and what lies where in its current stage.
#pragma once

#include "device/core/ring.cuh"
#include "device/core/tile.cuh"
#include "ops/gemm/sm90/layout.h"

namespace samebits::ops::gemm::sm90 {

template <Config C>
class Stages : public core::Ring<layout_of(C).stages, C.stage_bytes()> {
 public:
  static_assert(core::fits_shared_memory<layout_of(C).bytes, 1024 * C.shared_kib>() && layout_of(C).stages > 1);

  SB_INLINE explicit Stages(u32 shared)
      : core::Ring<layout_of(C).stages, C.stage_bytes()>(shared, shared + layout_of(C).barriers),
        scales_(shared + layout_of(C).scales) {}

  [[nodiscard]] SB_INLINE core::SharedTile<C.a_tile()> a() const { return {this->address()}; }
  [[nodiscard]] SB_INLINE core::SharedTile<C.a_load()> loaded_a() const {
    return {this->address() + C.a_load_offset()};
  }
  [[nodiscard]] SB_INLINE core::SharedTile<C.b_tile()> b() const { return {this->address() + C.a_tile().bytes()}; }
  /// The whole of b's tile, or a gated one's half.
  [[nodiscard]] SB_INLINE core::SharedTile<C.b_load()> loaded_b(int half) const {
    return {b().address + half * C.b_load().bytes()};
  }

  [[nodiscard]] SB_INLINE u32 a_scales(int row) const { return scales() + 4 * C.scale_words(C.a_blocks) * row; }
  [[nodiscard]] SB_INLINE u32 b_scales(int row) const {
    return scales() + C.b_scales_offset() + 4 * C.scale_words(C.b_blocks) * row;
  }

 private:
  [[nodiscard]] SB_INLINE u32 scales() const { return scales_ + this->stage() * C.stage_scale_bytes(); }

  u32 scales_;
};

}  // namespace samebits::ops::gemm::sm90
