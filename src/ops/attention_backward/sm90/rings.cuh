// The pipelines between a sweep's warps.
#pragma once

#include "device/core/mailbox.cuh"
#include "device/core/tile.cuh"
#include "ops/attention_backward/common/tiles.cuh"
#include "ops/attention_backward/sm90/config.h"

namespace samebits::ops::attention_backward::sm90 {

/// A ring of streamed tiles. With `StatisticsBytes`, a stage also has one number for each row.
template <core::TileShape Shape, int Stages, int StatisticsBytes>
class Stream : public core::Ring<Stages, Shape.bytes(), false> {
 public:
  static constexpr core::TileShape shape = Shape;

  SB_INLINE Stream(u32 tiles, u32 statistics, u32 barriers)
      : core::Ring<Stages, Shape.bytes(), false>(tiles, barriers), statistics_(statistics) {}

  [[nodiscard]] SB_INLINE core::SharedTile<Shape> tile() const { return {this->address()}; }
  [[nodiscard]] SB_INLINE u32 statistics() const { return statistics_ + this->stage() * StatisticsBytes; }

  SB_INLINE void release_previous(bool really = true) const {
    this->release(this->stage() == 0 ? Stages - 1 : this->stage() - 1, really);
  }

 private:
  u32 statistics_;
};

/// Each consumer warpgroup has its own ring of resident rows, so one can start an item while the other ends the last.
template <Config C>
struct Rings {
  core::Mailbox<Item> items;
  core::Ring<1, 0, false> resident;
  Stream<C.x_tile(), C.x_stages(), C.statistics_bytes()> x;
  Stream<C.y_tile(), C.y_stages(), C.statistics_bytes()> y;
  core::Ring<C.handover_stages, C.handover_bytes(), false> handover;

  SB_INLINE Rings(u32 shared, int warpgroup)
      : items(shared + C.shared().items),
        resident(shared + C.shared().resident + warpgroup * C.first_resident_bytes(),
                 shared + C.shared().resident_barriers + warpgroup * core::ring_barrier_bytes(1)),
        x(shared + C.shared().x, shared + C.shared().lse, shared + C.shared().x_barriers),
        y(shared + C.shared().y, shared + C.shared().delta, shared + C.shared().y_barriers),
        handover(shared + C.shared().handover, shared + C.shared().handover_barriers) {}

  /// Every warp but the scheduler reads the mailbox.
  static SB_INLINE void init(u32 shared) {
    const Rings rings(shared, 0);
    rings.items.init(C.threads / core::warp_threads - 1);
    rings.resident.init(core::warpgroup_warps);
    Rings(shared, 1).resident.init(core::warpgroup_warps);
    rings.x.init(C.consumer_warps);
    rings.y.init(C.consumer_warps);
    rings.handover.init(core::warpgroup_warps, core::warpgroup_warps);
    ptx::mbarrier_init(shared + C.shared().tail_barriers, 1);
    ptx::mbarrier_init(shared + C.shared().tail_barriers + 8, 1);
  }

  [[nodiscard]] SB_INLINE core::SharedTile<C.resident_x()> resident_x() const { return {resident.address()}; }
  [[nodiscard]] SB_INLINE core::SharedTile<C.resident_y()> resident_y() const {
    return {resident.address() + (C.split() ? 0 : C.resident_x().bytes())};
  }
};

/// A consumer warpgroup's resident rows.
template <Config C>
SB_INLINE Range rows_of(const Item& item, int warpgroup) {
  const int first = item.first_row + warpgroup * core::warpgroup_rows % C.rows();
  return {first, first + core::warpgroup_rows};
}

}  // namespace samebits::ops::attention_backward::sm90
