// What a block's roles share: the kernel's traits, its shared memory, and single elements' way in and out of it.
//
// A kernel is given a `Monoid`, which has
//   In, Out, Value     the types of an input, a result, and what is combined
//   identity(), (a, b) the operator, for which `a` is the earlier
//   read(in)           an input as a value
//   write(init, value) the result for a value
//   restart()          if `keyed`: an identity that hides all that came before it
//   batch              elements that a thread loads at once: 1 keeps the loops of a costly operator rolled
//   exact              whether the operator is associative to the bit
//   takes_garbage      whether the operator may be applied to what lies past the end of a row
#pragma once

#include "device/core/roles.cuh"
#include "device/ptx/fresh.cuh"
#include "ops/scan/common/block.h"

namespace samebits::ops::scan {

/// Named barriers. In each tile the roles pass `announced`, `carried` and `scanned`, in this order.
enum Barrier : u8 { announced, among_workers, carried, scanned };

/// `TheSource` is the type of `x` in global memory. If it is narrower than an input, `gather` widens it.
template <class TheMonoid, Tiling TheTiling, bool Backward, bool Portable, class TheSource = typename TheMonoid::In>
struct Block {
  using Monoid = TheMonoid;
  using Source = TheSource;
  using In = typename Monoid::In;
  using Out = typename Monoid::Out;
  using Value = typename Monoid::Value;

  static constexpr Tiling tiling = TheTiling;
  static constexpr int step = Backward ? -1 : 1;
  static constexpr SharedLayout shared = {sizeof(In), sizeof(Out), sizeof(Value), Portable};
  static constexpr bool portable = Portable;
  static constexpr bool widens = sizeof(Source) < sizeof(In);
  static constexpr int levels = tiling == Tiling::packed ? 0 : tiling == Tiling::cluster ? 1 : outer_levels;
  static_assert(core::fits_shared_memory<shared.bytes()>());
  static_assert(!Portable || tiling != Tiling::cluster);

  template <class T, int Offset>
  SB_INLINE static T* at(int shift = 0) {
    extern __shared__ __align__(SharedLayout::alignment) u8 scan_shared[];
    return reinterpret_cast<T*>(scan_shared + Offset + shift);
  }

  SB_INLINE static TileMessage& message() { return *at<TileMessage, shared.message()>(); }
  SB_INLINE static u32* key_changes() { return at<u32, shared.key_changes()>(); }
  SB_INLINE static Value* tails() { return at<Value, shared.tails()>(); }
  SB_INLINE static Value* run_totals() { return at<Value, shared.run_totals()>(); }
  SB_INLINE static Value* bundle_totals() { return at<Value, shared.bundle_totals()>(); }
  SB_INLINE static Value* siblings(int level) { return at<Value, shared.siblings()>() + level * outer_radix; }
  SB_INLINE static Value* carries() { return at<Value, shared.carries()>(); }
  SB_INLINE static Value& init() { return carries()[outer_levels]; }

  SB_INLINE static u32 address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }
  SB_INLINE static u32 loaded_barrier() { return address(at<u64, shared.barriers()>()); }
  SB_INLINE static u32 siblings_barrier() { return loaded_barrier() + 8; }

  // Position p of the tile is element `p * step` of these.

  SB_INLINE static In* inputs(const TileMessage& message) {
    if constexpr (!is_staged) return static_cast<In*>(const_cast<void*>(message.x));
    return at<In, 0>(message.x_shift) + (Backward ? piece_length : 0);
  }

  SB_INLINE static Out* results(const TileMessage& message) {
    if constexpr (!is_staged) return static_cast<Out*>(message.out);
    return at<Out, shared.out_stage()>(message.out_shift) + (Backward ? piece_length : 0);
  }

  static constexpr bool is_staged = shared.staged();
  static constexpr bool has_one_stage = shared.one_stage();
};

SB_INLINE int worker_index() {
  const int index = ptx::fresh_thread_index();
  __builtin_assume(index < workers);
  return index;
}

/// The whole 16-byte chunks among a tile's elements, if these are dense and run in the direction of `Step`.
template <int Step, class T>
SB_INLINE Span chunk_span(const Params& params, Tensor tensor, const T* first, int count) {
  if constexpr (16 % sizeof(T) != 0) {
    return {};
  } else {
    constexpr int size = sizeof(T);
    const auto address = static_cast<u32>(reinterpret_cast<u64>(first));
    if (params.layout.along.stride[tensor] != Step || !params.linear[tensor] || address % size != 0) return {};
    const int head = lesser(static_cast<int>((Step > 0 ? -address : address + size) % 16) / size, count);
    return {head, (count - head) & -(16 / size)};
  }
}

/// The element of a span that has the lowest address.
template <int Step, class T>
SB_INLINE T* lowest(T* first, Span span) {
  return Step > 0 ? first + span.first : first - (span.first + span.count - 1);
}

/// Counts the elements from a tile's first to its position p.
struct LinearOffsets {
  static constexpr int in_flight = 4;  // loads, for each thread
  i64 stride;

  SB_INLINE i64 operator()(int p) const { return p * stride; }
};

/// The same for a tile of whole rows with gaps between them.
struct RowOffsets {
  static constexpr int in_flight = 1;  // more would spill
  const Layout& layout;
  Tensor tensor;
  i64 row;
  i64 first = layout.offset(tensor, row, 0);

  SB_INLINE i64 operator()(u32 p) const {
    const auto length = static_cast<u32>(layout.length());
    return layout.offset(tensor, row + p / length, p % length) - first;
  }
};

/// Calls `visit` with one of those.
template <class B, class Visit>
SB_INLINE void with_offsets(const Params& params, Tensor tensor, i64 row, Visit visit) {
  if (B::tiling != Tiling::packed || params.linear[tensor]) {
    visit(LinearOffsets{params.layout.along.stride[tensor]});
  } else {
    visit(RowOffsets{params.layout, tensor, row});
  }
}

/// Has the workers run `write(p, read(p))` for the positions below `count` that are outside `span`.
template <int InFlight, class Read, class Write>
SB_INLINE void copy_outside(Span span, int count, Read read, Write write) {
  constexpr int in_flight = sizeof(read(0)) <= 8 ? InFlight : 1;
  const auto position = [&](int i) { return i < span.first ? i : i + span.count; };
  count -= span.count;
#pragma unroll 1
  for (int first = worker_index(); first < count; first += in_flight * workers) {
    decltype(read(0)) held[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) held[i] = read(position(lesser(first + i * workers, count - 1)));
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      if (first + i * workers < count) write(position(first + i * workers), held[i]);
    }
  }
}

/// Brings in what doesn't move in chunks.
template <class B>
SB_INLINE void gather(const Params& params, const TileMessage& message) {
  if (!B::is_staged || message.loaded.count == message.tile.count) return;
  const auto* x = static_cast<const typename B::Source*>(message.x);
  auto* stage = B::inputs(message);
  with_offsets<B>(params, in_x, message.tile.row, [&](auto offset_of) {
    copy_outside<offset_of.in_flight>(
        message.loaded, message.tile.count, [&](int p) { return x[offset_of(p)]; },
        [&](int p, const auto& element) { stage[p * B::step] = element; });
  });
  ptx::named_barrier_sync(among_workers, workers);
}

/// Takes out what doesn't move in chunks.
template <class B>
SB_INLINE void scatter(const Params& params, const TileMessage& message) {
  if (!B::is_staged || message.stored.count == message.tile.count) return;
  ptx::named_barrier_sync(among_workers, workers);
  auto* out = static_cast<typename B::Out*>(message.out);
  const auto* stage = B::results(message);
  with_offsets<B>(params, in_out, message.tile.row, [&](auto offset_of) {
    copy_outside<offset_of.in_flight>(
        message.stored, message.tile.count, [&](int p) { return stage[p * B::step]; },
        [&](int p, const auto& element) { out[offset_of(p)] = element; });
  });
}

/// The first `count` values, from left to right. There are at most `Most`.
template <int Most, class Monoid>
SB_INLINE auto fold(const Monoid& monoid, const typename Monoid::Value* values, int count) {
  constexpr int unrolled = Monoid::batch > 1 ? Most : 1;
  auto total = monoid.identity();
#pragma unroll unrolled
  for (int i = 0; i < Most; ++i) {
    if (i < count) total = monoid(total, values[i]);
  }
  return total;
}

}  // namespace samebits::ops::scan
