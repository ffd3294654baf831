// The sampler. Two fast paths serve nearly all rows, and a radix select the rest. All three draw the same token.
#pragma once

#include "ops/rows/gpu/shortlist.cuh"
#include "ops/rows/gpu/weights.cuh"

namespace samebits::ops::rows {

/// The masses of a row in `mass_bins` bins, by how far a logit lies below the largest. A bin is a 128th of an octave of
/// weight, so it holds few elements. Their masses are multiples of one power of 2, and in that unit fit 25 bits. So an
/// element takes one atomic addition of 32 bits, and a second only to carry.
template <Shape S, DType Type>
class MassHistogram {
 public:
  static constexpr int in_octave = 128;
  static_assert(mass_bins == 32 * in_octave);
  /// From here on lies all that is lighter, in a bin for each lane.
  static constexpr int rest = mass_bins - 32;

  SB_INLINE MassHistogram(Team<S>& team, const Softmax& softmax) : team_(team), softmax_(softmax) {}

  /// A bin as a float, which never falls as `value` does, and goes on past the last.
  [[nodiscard]] SB_INLINE float level_of(float value) const { return softmax_.steps_below(value, in_octave); }
  static SB_INLINE float level_of_bin(int bin) { return float_of(bits_of(0x1p23F) + bin); }

  /// Nothing from this bin on has mass.
  static constexpr int massless = 41 * in_octave;

  SB_INLINE void count(const RowReader<S, Type>& x) const {
#pragma unroll 1
    for (int i = team_.thread(); i < mass_bins; i += team_.threads()) reinterpret_cast<u64*>(low())[i] = 0;
    __syncthreads();
    team_.for_each_span(
        [&](const Span& span) { x.for_each_part(span, [&](const auto& values, int) { add(values); }); });
    __syncthreads();
  }

  /// The bin that `point_of(total)` falls in. Blocks read each other's totals of octaves, and then one octave.
  template <class PointOf>
  SB_INLINE Found find(const Ranking<S, Type>& ranking, const PointOf& point_of) {
    const int lane = team_.lane();
    auto* table = team_.template next_table<u64>();
#pragma unroll 1
    for (int octave = team_.warp(); octave < mass_bins / in_octave; octave += team_.warps()) {
      u64 sum = 0;
#pragma unroll
      for (int first = 0; first < in_octave; first += 32) {
        const int bin = octave * in_octave + first + lane;
        sum += u64{high()[bin]} << 32 | low()[bin];
      }
      sum = warp_sum(sum);
      if (lane == 0) table[octave] = sum << unit_bits(octave);
    }
    team_.sync();
    const Found octave = team_.by_first_warp([&] {
      return find_lane(team_.sum_over_blocks([&](int block) { return team_.read(table + lane, block); }), point_of);
    });
    const int first = octave.index * in_octave;
    ranking.fill(in_octave, [&](int i) {
      return team_.sum_over_blocks([&](int block) {
        return u64{team_.read(high() + first + i, block)} << 32 | team_.read(low() + first + i, block);
      }) << unit_bits(octave.index);
    });
    const Found bin = ranking.find(in_octave, [&](u64) { return octave.point; });
    return {first + bin.index, bin.point, bin.amount};
  }

 private:
  /// All of a part go through each stage together, to overlap their latencies.
  template <class Part>
  SB_INLINE void add(const Part& values) const {
    constexpr int length = RowReader<S, Type>::part_length;
    int bins[length];
    u32 units[length];
    u32 before[length];
#pragma unroll
    for (int i = 0; i < length; ++i) {
      const u32 bin = bits_of(level_of(values[i])) - bits_of(level_of_bin(0));
      bins[i] = lesser<u32>(bin, rest + team_.lane());
      // What the weight's exponent gains, to be counted in the octave's unit.
      const u32 scale = (lesser(bins[i] & -in_octave, 16 * in_octave) << 16) + (24 << 23);
      units[i] = bin < massless ? static_cast<u32>(float_of(bits_of(softmax_.near_weight(values[i])) + scale)) : 0;
      before[i] = atomicAdd(low() + bins[i], units[i]);
    }
    bool carries = false;
#pragma unroll
    for (int i = 0; i < length; ++i) carries |= before[i] + units[i] < units[i];
    if (!carries) return;
#pragma unroll
    for (int i = 0; i < length; ++i) {
      if (before[i] + units[i] < units[i]) atomicAdd(high() + bins[i], 1);
    }
  }

  /// An octave's masses are multiples of 2 to this power.
  static SB_INLINE int unit_bits(int octave) { return greater(16 - octave, 0); }
  [[nodiscard]] SB_INLINE u32* low() const { return shared_at<u32>(team_.shared().histogram()); }
  [[nodiscard]] SB_INLINE u32* high() const { return low() + mass_bins; }

  Team<S>& team_;
  const Softmax& softmax_;
};

/// One row's draw. The whole team calls a path, and its leader gets the token. A fast path may give up, in all blocks.
template <Shape S, DType Type>
class Sampler {
 public:
  static constexpr int gave_up = -1;

  SB_INLINE Sampler(Team<S>& team, const RowReader<S, Type>& x, const Draw& draw, const Softmax& softmax)
      : team_(team), x_(x), draw_(draw), softmax_(softmax), ranking_(team, x) {}

  /// For a small `k`, whose winners all reach `threshold`. The first block does the rest on a list of those that do.
  SB_INLINE int by_shortlist(int k, float threshold) {
    Shortlist<S, Type> list(team_, x_);
    list.add_from(greater(threshold, -0x1.FFFFFEp127F), [](float, int) { return true; });  // −∞ has no mass
    if (!list.gather()) return gave_up;
    if (team_.block() != 0) return 0;
    int kept = lesser(k, list.count());
    if (warp_uniform(kept > 1 && draw_.top_p < 1)) {
      kept = last_kept(list, kept, [&](u64 total) { return draw_.last_point(total); }) + 1;
    }
    if (warp_uniform(kept == 1)) return index_in(list[0]);

    const u64* masses = ranking_.amounts();
    ranking_.fill(kept, [&](int i) { return draw_.mass_after_min_p(softmax_.weight(list.value(i))); });
    int& token = shared_variable<int>();
#pragma unroll 1
    for (int i = team_.thread(); i < kept; i += team_.threads()) {
      const int index = index_in(list[i]);
      u64 before = 0;
      u64 total = 0;
#pragma unroll 4
      for (int j = 0; j < kept; ++j) {
        total += masses[j];
        before += index_in(list[j]) < index ? masses[j] : 0;
      }
      if (draw_.point(total) - before < masses[i]) token = index;
    }
    __syncthreads();
    return token;
  }

  /// The path without top-k. One pass finds the bin in which top-p cuts, if it does. A second adds up each span's
  /// masses above that bin, and lists the bin's own elements, of which the first block adds those that are kept.
  SB_INLINE int by_histogram() {
    MassHistogram<S, Type> histogram(team_, softmax_);
    const bool cuts = warp_uniform(draw_.top_p < 1);
    Found bin = {.index = histogram.massless};
    if (cuts) {
      histogram.count(x_);
      bin = histogram.find(ranking_, [&](u64 total) { return draw_.last_point(total); });
      if (warp_uniform(bin.index >= histogram.rest)) return gave_up;
    }

    Shortlist<S, Type> list(team_, x_);
    const float limit = histogram.level_of_bin(bin.index);
    const float min_p = draw_.min_p;  // or each element would load it from shared memory
    const u64* table = ranking_.tally([&](const Span& span) {
      u64 sum = 0;
      u32 chosen = 0;
      x_.for_each_part(span, [&](const auto& values, int first) {
        if (histogram.level_of(values.largest()) > limit) return;
        u32 bits = 0;
#pragma unroll
        for (int i = 0; i < RowReader<S, Type>::part_length; ++i) {
          const float level = histogram.level_of(values[i]);
          const float weight = softmax_.near_weight(values[i]);
          sum += mass_of(level < limit && weight >= min_p ? weight : 0);
          if (level == limit) bits |= 1U << i;
        }
        chosen |= bits << first;
      });
      if (cuts) list.add(span, chosen);
      return sum;
    });
    if (!cuts) team_.sync();
    if (cuts && !list.gather()) return gave_up;
    if (team_.block() != 0) return 0;

    const int kept = cuts ? last_kept(list, list.count(), [&](u64) { return bin.point; }) + 1 : 0;
    ranking_.fill_with_spans(table);
#pragma unroll 1
    for (int i = team_.thread(); i < kept; i += team_.threads()) {
      ranking_.add(index_in(list[i]) / S.span(), draw_.mass_after_min_p(softmax_.weight(list.value(i))));
    }
    __syncthreads();
    return ranking_.search_spans(kept_mass(cuts ? list[kept - 1] : 0), [&](u64 total) { return draw_.point(total); });
  }

  /// Each filter raises the least rank that is kept.
  SB_INLINE int by_radix_select(int k) {
    u64 lowest = 0;
    if (warp_uniform(k < team_.length())) lowest = ranking_.cut_after(k);
    if (warp_uniform(draw_.top_p < 1)) {
      lowest = ranking_.cut(
          lowest, [&](float value) { return mass_of(softmax_.weight(value)); },
          [&](u64 total) { return draw_.last_point(total); });
    }
    return ranking_.locate(key_in(lowest), kept_mass(lowest), [&](u64 total) { return draw_.point(total); });
  }

 private:
  [[nodiscard]] SB_INLINE auto kept_mass(u64 lowest) const {
    return [this, lowest](float value, int index) {
      return draw_.mass_after_min_p(ranking_.rank(value, index) >= lowest ? softmax_.weight(value) : 0);
    };
  }

  /// The place, among the list's first `count`, on whose mass `point_of(total)` falls.
  template <class PointOf>
  SB_INLINE int last_kept(const Shortlist<S, Type>& list, int count, const PointOf& point_of) const {
    ranking_.fill(count, [&](int i) { return mass_of(softmax_.weight(list.value(i))); });
    return ranking_.find(count, point_of).index;
  }

  Team<S>& team_;
  const RowReader<S, Type>& x_;
  const Draw& draw_;
  const Softmax& softmax_;
  Ranking<S, Type> ranking_;
};

template <SampleConfig C>
__global__ void __launch_bounds__(C.shape.max_threads()) sample(const __grid_constant__ SampleParams params) {
  Team<C.shape> team(params.batch);
  team.for_each_row([&](const Row& row) {
    RowReader<C.shape, C.x> x(team, params.x.at(row), Padding::minus_infinity);
    const Draw draw(params, row);
    // The sampler needs every register, so it reads the options from here. `find_peaks` has the barrier in between.
    Draw& shared_draw = shared_variable<Draw>();
    if (team.thread() == 0) shared_draw = draw;
    x.cache(team);
    const int k = draw.temperature == 0 ? 1 : draw.top_k;
    const Peaks peaks = find_peaks(team, x, k);
    const Softmax softmax = Softmax(draw.temperature).of_row(peaks.largest);

    int token = -1;
    float sum = 0;
    if (warp_uniform(softmax.is_defined() && draw.is_in_range())) {
      if (params.logprobs.present) sum = weigh_row(team, x, softmax).sum;
      Sampler<C.shape, C.x> sampler(team, x, shared_draw, softmax);
      if (warp_uniform(peaks.has_threshold)) {
        token = sampler.by_shortlist(k, peaks.threshold);
      } else if (warp_uniform(k == team.length() && (draw.top_p == 1 || team.shared().histogram_bytes > 0))) {
        token = sampler.by_histogram();
      }
      if (warp_uniform(token == sampler.gave_up)) token = sampler.by_radix_select(k);
    }
    if (!team.leads()) return;
    params.tokens.set_index(row, 0, token);
    if (!params.logprobs.present) return;
    *static_cast<float*>(params.logprobs.at(row)) =
        token < 0 ? not_a_number() : softmax.log_probability(x[token], elementary::log(sum));
  });
}

}  // namespace samebits::ops::rows
