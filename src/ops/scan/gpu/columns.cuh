// The scan along an outer axis. Neighbouring rows are neighbours in memory, so the lanes of a warp take one each.
//
// A team of threads shares each row, a run apiece, and walks down it one bundle at a step. No block waits for another:
// where there are too few rows to go round, a first launch finds every bundle's total, so a team can start anywhere.
#pragma once

#include "device/core/roles.cuh"
#include "device/ptx/fresh.cuh"
#include "ops/scan/gpu/monoids.cuh"

namespace samebits::ops::scan {

/// A row's carries at the levels above a bundle, from the innermost.
template <class Monoid>
class RowCarries {
  using Value = typename Monoid::Value;

 public:
  SB_INLINE RowCarries() {
    for (Value& carry : carries_) carry = Monoid::identity();
  }

  [[nodiscard]] SB_INLINE Value onto(Value value) const {
#pragma unroll
    for (const Value carry : carries_) value = Monoid{}(carry, value);
    return value;
  }

  /// Counts on past the child of level `From` that holds this bundle: the bundle itself, or its piece. A group that
  /// this fills becomes a total of the level above.
  template <int From = 0>
  SB_INLINE void add(int bundle, Value total) {
    bool rises = true;
#pragma unroll
    for (int level = From; level <= outer_levels; ++level) {
      if (!rises) continue;
      total = Monoid{}(carries_[level], total);
      rises = level == 0 ? bundle % inner_radix == inner_radix - 1
                         : outer_digit(bundle / inner_radix, level - 1) == outer_radix - 1;
      carries_[level] = rises ? Monoid::identity() : total;
    }
  }

 private:
  Value carries_[outer_levels + 1];
};

/// One run of a row, in a thread's registers. Only its first `count` elements exist.
template <class Monoid>
class HeldRun {
  using In = typename Monoid::In;
  using Value = typename Monoid::Value;
  static constexpr int unrolled = Monoid::batch > 1 ? run_length : 1;

 public:
  SB_INLINE HeldRun(const In* from, i64 stride, int count) : count_(count) {
#pragma unroll
    for (int j = 0; j < run_length; ++j, from += stride) inputs_[j] = j < count ? *from : 0;
  }

  [[nodiscard]] SB_INLINE Value total() const {
    Value total = Monoid::identity();
#pragma unroll unrolled
    for (const In input : inputs_) total = Monoid{}(total, Monoid::read(input));
    return total;
  }

  /// Writes `result(v)` for each value v of the run's own scan.
  template <class Result>
  SB_INLINE void scan(typename Monoid::Out* to, i64 stride, bool exclusive, Result result) const {
    Value through = Monoid::identity();
#pragma unroll unrolled
    for (int j = 0; j < run_length; ++j, to += stride) {
      // For Blackwell, a loop that can return is not wholly unrolled, which puts the run in local memory.
      if (ptx::on_blackwell && j >= count_) continue;
      if (!ptx::on_blackwell && j == count_) return;
      const Value before = through;
      through = Monoid{}(before, Monoid::read(inputs_[j]));
      *to = result(exclusive ? before : through);
    }
  }

 private:
  In inputs_[run_length];
  int count_;
};

/// The threads of a block that share a row.
template <class Monoid>
class Team {
  using Value = typename Monoid::Value;

 public:
  SB_INLINE explicit Team(int size) : width_bits_(__ffs(columns_threads) - __ffs(size)) {}

  [[nodiscard]] SB_INLINE int member() const { return ptx::fresh_thread_index() >> width_bits_; }
  [[nodiscard]] SB_INLINE i64 row(i64 band) const { return (band << width_bits_) + column(); }

  /// Calls `visit(m, value of member m)` for each in order. The whole block calls this.
  template <class Visit>
  SB_INLINE void share(Value value, Visit visit) {
    __shared__ Value values[2][columns_threads];  // calls take turns, so one barrier is enough
    turn_ ^= 1;
    values[turn_][threadIdx.x] = value;
    __syncthreads();
    const Value* own = values[turn_] + column();
    for (int m = 0; m < columns_threads >> width_bits_; ++m) visit(m, own[m << width_bits_]);
  }

 private:
  [[nodiscard]] SB_INLINE int column() const { return ptx::fresh_thread_index() & ((1 << width_bits_) - 1); }

  int width_bits_;  // of the rows in a band
  int turn_ = 0;
};

/// A row's carries at the start of bundle `end`, from the totals of the bundles before it. The team is a full one.
template <class Monoid>
SB_INLINE RowCarries<Monoid> carries_at(int end, const typename Monoid::Value* totals, i64 stride, Team<Monoid>& team) {
  const auto fold_piece = [&](int first) {
    auto total = Monoid::identity();
#pragma unroll 8
    for (int i = 0; i < inner_radix; ++i) {
      total = Monoid{}(total, first + i < end ? totals[(first + i) * stride] : Monoid::identity());
    }
    return total;
  };
  RowCarries<Monoid> carries;
  for (int first = 0; first < end; first += inner_radix * inner_radix) {
    team.share(fold_piece(first + team.member() * inner_radix), [&](int member, auto total) {
      const int bundle = first + member * inner_radix;
      if (bundle + inner_radix <= end) {
        carries.template add<1>(bundle, total);
      } else if (bundle < end) {
        carries.add(bundle, total);
      }
    });
  }
  return carries;
}

/// Only Hopper's code fits the registers of two blocks on an SM.
template <ColumnsConfig C>
__global__ __launch_bounds__(columns_threads, size_of(C.arithmetic.out) <= 4 && ptx::capability == 90
                                                  ? 2
                                                  : 1) void scan_columns(const __grid_constant__ ColumnsParams params) {
  using Monoid = Plain<C.arithmetic>;
  using Value = typename Monoid::Value;
  const Layout& layout = params.scan.layout;
  Team<Monoid> team(params.team);
  ptx::pdl_wait_and_launch_dependents();
  const Value init = Monoid::init(params.scan);

  for (u32 task = blockIdx.x; task < params.tasks; task += gridDim.x) {
    const i64 row = lesser(team.row(task % params.bands), layout.rows - 1);
    const bool real = row == team.row(task % params.bands);
    const auto* x = static_cast<const typename Monoid::In*>(params.scan.x) + layout.offset(in_x, row, 0);
    auto* out = static_cast<typename Monoid::Out*>(params.scan.out) + layout.offset(in_out, row, 0);
    Value* totals = static_cast<Value*>(params.totals) + row;
    const int begin = static_cast<int>(task / params.bands) * params.stretch;
    auto carries = carries_at(C.totals_only ? 0 : begin, totals, layout.rows, team);

    for (int bundle = begin; bundle < lesser(begin + params.stretch, params.bundles); ++bundle) {
      const int member = team.member();
      const i64 first = (i64{bundle} * inner_radix + member) * run_length;
      const HeldRun<Monoid> run(x + first * layout.along.stride[in_x], layout.along.stride[in_x],
                                real ? static_cast<int>(clamped<i64>(layout.length() - first, 0, run_length)) : 0);
      Value total = Monoid::identity();
      Value run_carry = total;
      team.share(run.total(), [&](int other, Value run_total) {
        if (other == member) run_carry = total;
        total = Monoid{}(total, run_total);
      });
      if constexpr (C.totals_only) {
        if (real && member == 0) totals[bundle * layout.rows] = total;
      } else {
        run.scan(out + first * layout.along.stride[in_out], layout.along.stride[in_out], params.scan.exclusive,
                 [&](Value value) { return Monoid::write(init, carries.onto(Monoid{}(run_carry, value))); });
        carries.add(bundle, total);
      }
    }
  }
}

}  // namespace samebits::ops::scan
