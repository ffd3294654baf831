// A few of a long row's elements, which a cluster picks out and its first block sorts.
#pragma once

#include "ops/rows/gpu/ranking.cuh"

namespace samebits::ops::rows {

/// What one pass tells about a row's highest elements.
struct Peaks {
  float largest;    // or NaN
  float threshold;  // at least k elements reach it, and seldom many more
  bool has_threshold;
};

/// Cuts the row into up to 256 groups. The k-th highest of their largest elements is the threshold.
template <Shape S, DType Type>
SB_INLINE Peaks find_peaks(Team<S>& team, const RowReader<S, Type>& x, int k) {
  using Keys = Ranking<S, Type>;
  constexpr int most_groups = 256;
  // A group is what some lanes of a warp hold, so the groups in a warp are a power of 2.
  const int in_warp = lesser(32, 1 << (31 - __clz(most_groups / (team.blocks() * team.warps()))));
  const int groups = in_warp * team.warps() * team.blocks();

  float own = -infinity();
  team.for_each_span([&](const Span& span) { own = Larger()(own, x(span).largest()); });
#pragma unroll
  for (int bit = 16; bit > 0; bit /= 2) {
    if (bit >= in_warp) own = Larger()(own, __shfl_xor_sync(~0U, own, bit));
  }
  auto* table = team.template next_table<u32>();
  if (team.lane() < in_warp) table[team.warp() * in_warp + team.lane()] = Keys::key(own);
  team.sync();

  return team.by_first_warp([&] {
    u32 keys[most_groups / 32];
    u32 highest = 0;
#pragma unroll
    for (int j = 0; j < most_groups / 32; ++j)
      keys[j] = team.read_span(table, lesser(j * 32 + team.lane(), groups - 1));
#pragma unroll
    for (int j = 0; j < most_groups / 32; ++j) {
      if (j * 32 + team.lane() >= groups) keys[j] = 0;
      highest = greater(highest, keys[j]);
    }
    highest = __reduce_max_sync(~0U, highest);
    const float largest = Keys::value_of_key(highest);
    if (k == 1 || k > groups - groups / 8) return Peaks{largest, largest, k == 1};

    u32 threshold = 0;  // found bit by bit, until few more than k groups reach it
#pragma unroll 1
    for (u32 bit = 1U << (Keys::key_bits - 1); bit != 0; bit /= 2) {
      if ((threshold | bit) > highest) continue;
      int reaching = 0;
#pragma unroll
      for (const u32 key : keys) reaching += key >= (threshold | bit) ? 1 : 0;
      reaching = static_cast<int>(__reduce_add_sync(~0U, reaching));
      if (reaching >= k) threshold |= bit;
      if (reaching >= k && reaching <= k + k / 8) break;
    }
    return Peaks{largest, Keys::value_of_key(greater(threshold, Keys::key(-infinity()))), true};
  });
}

/// Each block lists ranks in its own shared memory, and the first then gathers them.
template <Shape S, DType Type>
class Shortlist {
 public:
  /// A `Team::sync` must lie between the last list's `gather` and this.
  SB_INLINE Shortlist(Team<S>& team, const RowReader<S, Type>& x) : team_(team), x_(x) {
    if (team.thread() == 0) listed() = 0;
    __syncthreads();
  }

  /// Lists a lane's element i for each bit i of `chosen`.
  SB_INLINE void add(const Span& span, u32 chosen) const {
    if (span.left <= offset_in<S>(S.per_lane() - 1)) {
#pragma unroll 1
      for (int i = 0; i < S.per_lane(); ++i) chosen &= offset_in<S>(i) < span.left ? ~0U : ~(1U << i);
    }
    if (chosen == 0) return;
#pragma unroll 1
    for (int place = atomicAdd(&listed(), __popc(chosen)); chosen != 0 && place < capacity(); chosen &= chosen - 1) {
      const int offset = offset_in<S>(__ffs(static_cast<int>(chosen)) - 1);
      ranks()[place++] = Ranking<S, Type>::rank(x_.element(span, offset), span.first + offset);
    }
  }

  /// Lists the elements that are not below `threshold`, if `admits(value, index)`.
  template <class Admits>
  SB_INLINE void add_from(float threshold, const Admits& admits) const {
    team_.for_each_span([&](const Span& span) {
      if (S.run > 1 && x_(span).largest() < threshold) return;
      u32 chosen = 0;
      x_.for_each_part(span, [&](const auto& values, int first) {
        if (values.largest() < threshold) return;
        u32 bits = 0;
#pragma unroll
        for (int i = 0; i < RowReader<S, Type>::part_length; ++i) {
          if (!(values[i] < threshold) && admits(values[i], span.first + first * S.lanes + offset_in<S>(i)))
            bits |= 1U << i;
        }
        chosen |= bits << first;
      });
      add(span, chosen);
    });
  }

  /// Shares the lists, and tells all blocks whether they fit in one. If so, the first has them, from the highest down.
  SB_INLINE bool gather() {
    team_.sync();
    int ends[max_cluster] = {};
#pragma unroll
    for (int block = 0; block < max_cluster; ++block) {
      ends[block] = team_.read(&listed(), lesser(block, team_.blocks() - 1));
    }
#pragma unroll
    for (int block = 1; block < max_cluster; ++block) {
      ends[block] = ends[block - 1] + (block < team_.blocks() ? ends[block] : 0);
    }
    count_ = ends[max_cluster - 1];
    if (warp_uniform(count_ > capacity())) return false;
    if (team_.block() != 0) return true;

#pragma unroll 1
    for (int i = ends[0] + team_.thread(); i < count_; i += team_.threads()) {
      int owner = 0;
      int start = 0;
#pragma unroll
      for (const int end : ends) {
        if (i < end) continue;
        ++owner;
        start = end;
      }
      ranks()[i] = team_.read(ranks() + i - start, owner);
    }
    __syncthreads();
    warp_uniform(count_ <= lesser(team_.threads(), most_to_count)) ? sort_by_counting() : sort_bitonic();
    __syncthreads();
    return true;
  }

  [[nodiscard]] SB_INLINE int count() const { return count_; }
  SB_INLINE u64 operator[](int place) const { return ranks()[place]; }
  [[nodiscard]] SB_INLINE float value(int place) const {
    return Ranking<S, Type>::value_of_key(key_in(ranks()[place]));
  }

 private:
  static constexpr int most_to_count = 384;  // the bitonic sort is faster beyond

  static SB_INLINE int& listed() {
    __shared__ int count;
    return count;
  }
  [[nodiscard]] SB_INLINE u64* ranks() const { return shared_at<u64>(team_.shared().list()); }
  [[nodiscard]] SB_INLINE int capacity() const { return team_.shared().list_bytes / 8; }

  SB_INLINE void sort_by_counting() const {
    const bool has_one = team_.thread() < count_;
    const u64 own = has_one ? ranks()[team_.thread()] : 0;
    int higher = 0;
    if (has_one) {
#pragma unroll 8
      for (int i = 0; i < count_; ++i) higher += ranks()[i] > own ? 1 : 0;
    }
    __syncthreads();
    if (has_one) ranks()[higher] = own;
  }

  /// Every comparison runs one way, so it needs no padding to a power of two.
  SB_INLINE void sort_bitonic() const {
    for (int size = 2; size < 2 * count_; size *= 2) {
      for (int distance = size / 2; distance > 0; distance /= 2) {
        for (int pair = team_.thread();; pair += team_.threads()) {
          const int low = 2 * pair - (pair & (distance - 1));
          const int high = low ^ (2 * distance == size ? size - 1 : distance);
          if (low >= count_) break;
          if (high >= count_) continue;
          const u64 a = ranks()[low];
          const u64 b = ranks()[high];
          ranks()[low] = greater(a, b);
          ranks()[high] = lesser(a, b);
        }
        __syncthreads();
      }
    }
  }

  Team<S>& team_;
  const RowReader<S, Type>& x_;
  int count_ = 0;
};

}  // namespace samebits::ops::rows
