// A worker's two passes over its positions of a tile: one for the totals, and one that applies the carries.
#pragma once

#include "ops/scan/gpu/heads.cuh"
#include "ops/scan/gpu/look_back.cuh"

namespace samebits::ops::scan {

template <class B>
class Worker {
  using Monoid = typename B::Monoid;
  using Value = typename B::Value;
  static constexpr bool ragged = is_ragged(B::tiling);
  /// Where grouping changes no bit, a run starts from its carries, and its elements needn't each take them.
  static constexpr bool carries_once = Monoid::exact && !ragged;
  static constexpr int batch = Monoid::batch;
  static constexpr int unrolled = batch > 1 ? run_length : 1;
  static_assert(run_length % batch == 0);

 public:
  /// Looks at no element, so it runs while the tile loads.
  SB_INLINE Worker(const Params& params, const Monoid& monoid, const TileMessage& message)
      : params_(params), monoid_(monoid), message_(message), held_(message.tile.count - first()) {
    if constexpr (B::tiling == Tiling::packed) heads_ = row_heads(first(), static_cast<int>(params.layout.length()));
    if constexpr (B::tiling == Tiling::segments) heads_ = segment_heads(first(), params.cuts, message.tile);
    if constexpr (Monoid::keyed) key_heads_ = key_heads<B>(params, message.tile);
  }

  /// Finds the carries within the piece, and publishes its total.
  SB_INLINE void reduce() {
    const int worker = index_;
    if constexpr (ragged) {
      const int last_start = heads_.later != 0 ? 32 - __clz(static_cast<int>(heads_.later)) : run_end();
      B::tails()[worker] = fold_positions(monoid_.identity(), last_start, run_length);
      ptx::named_barrier_sync(among_workers, workers);
      if (run_end() < run_length) begun_ = B::tails()[worker - 1];
    }
    const Value total = fold_positions(begun_, 0, run_end());
    B::run_totals()[worker] = total;
    ragged ? ptx::named_barrier_sync(among_workers, workers) : __syncwarp();

    // The runs of a segment end in consecutive workers, and so its bundles end in consecutive sets of 16.
    const int digit = run() % inner_radix;
    const int bundle = run() / inner_radix;
    const bool ends_bundle = digit == inner_radix - 1;
    run_carry_ = fold<inner_radix - 1>(monoid_, B::run_totals() + worker - digit, digit);
    const Value through_run = monoid_(run_carry_, total);
    if (ends_bundle) B::bundle_totals()[worker / inner_radix] = through_run;
    ptx::named_barrier_sync(among_workers, workers);

    const Value* bundles = B::bundle_totals() + ceil_div(worker - digit, inner_radix) - bundle;
    bundle_carry_ = fold<inner_radix - 1>(monoid_, bundles, bundle);
    next_run_carry_ = ends_bundle ? monoid_.identity() : through_run;
    next_bundle_carry_ = ends_bundle ? monoid_(bundle_carry_, through_run) : bundle_carry_;
    if constexpr (B::levels > 0) {
      if (worker == workers - 1 && message_.tile.full) publish_piece<B>(params_, message_.tile, next_bundle_carry_);
    }
  }

  /// Writes the results to the stage, once the producer has found the carries from other tiles.
  SB_INLINE void scan() {
    if (held_ <= 0) return;
    const Value init = B::init();
    Value outer[greater(B::levels, 1)];
#pragma unroll
    for (int level = 0; level < B::levels; ++level) outer[level] = B::carries()[level];
    bool in_first_piece = heads_.start == 0;
    // Where the next run starts, unless a new segment has by then.
    const int next_run = (heads_.later & ((u64{1} << run_end()) - 1)) == 0 ? run_end() : run_length;
    const auto* inputs = B::inputs(message_) + first() * B::step;
    auto* results = B::results(message_) + first() * B::step;

    Value within_run = begun_;
    if constexpr (carries_once) within_run = under_carries(outer, true, within_run);
#pragma unroll unrolled
    for (int from = 0; from < run_length; from += batch) {
      // A result may replace its input, so the compiler would not load ahead by itself.
      typename B::In held[batch];
#pragma unroll
      for (int j = from; j < from + batch; ++j) {
        if (holds(j)) held[j - from] = inputs[j * B::step];
      }
#pragma unroll
      for (int j = from; j < from + batch; ++j) {
        if (!holds(j)) continue;
        if (ragged && j > 0 && j == next_run) {
          within_run = monoid_.identity();
          run_carry_ = next_run_carry_;
          bundle_carry_ = next_bundle_carry_;
        }
        if (ragged && j > 0 && (heads_.later >> (j - 1) & 1) != 0) {
          within_run = run_carry_ = bundle_carry_ = monoid_.identity();
          in_first_piece = false;
        }
        const Value before = at_key(within_run, j);
        within_run = monoid_(before, monoid_.read(held[j - from]));

        const Value value = params_.exclusive ? before : within_run;
        results[j * B::step] = monoid_.write(init, carries_once ? value : under_carries(outer, in_first_piece, value));
      }
    }
  }

 private:
  /// A value within its run, under the carries of all levels.
  [[nodiscard]] SB_INLINE Value under_carries(const Value* outer, bool in_first_piece, const Value& in_run) const {
    Value value = monoid_(bundle_carry_, monoid_(run_carry_, in_run));
    if (in_first_piece) {
#pragma unroll
      for (int level = 0; level < B::levels; ++level) value = monoid_(outer[level], value);
    }
    return value;
  }

  [[nodiscard]] SB_INLINE int first() const { return index_ * run_length; }
  [[nodiscard]] SB_INLINE bool holds(int j) const { return Monoid::takes_garbage || j < held_; }

  /// The number in its piece of the run that holds the worker's first position, and the position after that run.
  [[nodiscard]] SB_INLINE int run() const {
    return ragged ? static_cast<int>(static_cast<u32>(first() - heads_.start) / run_length) : index_;
  }
  [[nodiscard]] SB_INLINE int run_end() const { return heads_.start + (run() + 1) * run_length - first(); }

  /// What position j continues from.
  [[nodiscard]] SB_INLINE Value at_key(const Value& value, int j) const {
    if constexpr (Monoid::keyed) {
      if ((key_heads_ >> j & 1) != 0) return monoid_.restart();
    }
    return value;
  }

  [[nodiscard]] SB_INLINE Value fold_positions(Value total, int from, int to) const {
    if (held_ <= 0) return total;
    const auto* inputs = B::inputs(message_) + first() * B::step;
#pragma unroll unrolled
    for (int j = 0; j < run_length; ++j) {
      if (j >= from && j < to && holds(j)) total = monoid_(at_key(total, j), monoid_.read(inputs[j * B::step]));
    }
    return total;
  }

  const Params& params_;
  const Monoid& monoid_;
  const TileMessage& message_;
  int index_ = worker_index();
  int held_;  // positions from the worker's first to the tile's end
  Heads heads_;
  u64 key_heads_ = 0;
  Value begun_ = monoid_.identity();  // the part of the first run that the worker before holds
  Value run_carry_;
  Value bundle_carry_;
  Value next_run_carry_;
  Value next_bundle_carry_;
};

}  // namespace samebits::ops::scan
