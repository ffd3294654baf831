// The half of a prefill that carries the state. Rows of the state don't meet, so a block takes 64 of them from a
// sequence's first chunk to its last, and every product has those rows on its left and tokens across:
//
//   carrier:  R = Vᵀ − S Kᵀ · key_factors      U = R · solverᵀ      S ← decay · S + U · carry_factors · K
//   reader:   outᵀ = S Qᵀ · query_factors + U · scoresᵀ
//
// The carrier keeps S in its sums. Each of its products waits for the one before, and that chain is the kernel's time.
// So it hands S and U to a second warpgroup, whose products fill the gaps.
#pragma once

#include "device/core/ring.cuh"
#include "ops/gdn/fragments.cuh"
#include "ops/recurrent/packed.cuh"

namespace samebits::ops::gdn {

template <SweepConfig C>
struct Sweep {
  static_assert(core::fits_shared_memory<C.shared_bytes()>() && C.stages() >= 2);

  using KeyTile = core::Tile<C.key_tile()>;
  using ValueTile = core::Tile<C.value_tile()>;
  using State = float[C.key_dim / 2];
  using Sums = float[chunk_tokens / 2];
  using Operand = Fragments<C.input>;
  using Ring = core::Ring<C.stages(), C.stage_bytes(), false>;
  static constexpr int key_steps = C.key_dim / 16;

  // Named barriers.
  static constexpr int carriers = 1;
  static constexpr int readers = 2;

  /// An operand on its way from each thread of the carrier to the same thread of the reader.
  template <int Offset, int Steps, int Full, int Empty>
  struct Handover {
    static constexpr int threads = 2 * core::warpgroup_threads;

    static SB_INLINE u32 own_words(int step) {
      return ptx::shared_base() + Offset + 16 * (step * core::warpgroup_threads + thread());
    }

    static SB_INLINE void wait_until_empty() { ptx::barrier_sync(Empty, threads); }
    static SB_INLINE void publish() { ptx::barrier_arrive(Full, threads); }
    static SB_INLINE void release() { ptx::barrier_arrive(Empty, threads); }

    template <int Count>
    static SB_INLINE void write(const Fragments<C.input, Count>& part, int first_step = 0) {
#pragma unroll
      for (int step = 0; step < Count; ++step) ptx::store_u32x4(own_words(first_step + step), part.words[step]);
    }

    static SB_INLINE Fragments<C.input, Steps> take() {
      Fragments<C.input, Steps> operand;
      ptx::barrier_sync(Full, threads);
#pragma unroll
      for (int step = 0; step < Steps; ++step) ptx::load_u32x4(own_words(step), operand.words[step]);
      release();
      return operand;
    }
  };
  using SharedState = Handover<C.state_offset(), key_steps, 3, 4>;
  using SharedCorrections = Handover<C.corrections_offset(), chunk_steps, 5, 6>;

  struct Stage {
    u32 address;

    [[nodiscard]] SB_INLINE KeyTile queries() const { return {address}; }
    [[nodiscard]] SB_INLINE KeyTile keys() const { return {address + C.key_tile().bytes()}; }
    [[nodiscard]] SB_INLINE ValueTile values() const { return {address + 2 * C.key_tile().bytes()}; }
    [[nodiscard]] SB_INLINE u32 record() const { return address + C.record_offset(); }
    [[nodiscard]] SB_INLINE Factors factors(int part) const { return {record() + Record::whole_factors + part}; }
  };

  struct Item {
    recurrent::Span span;
    int index;  // of the span
    int head;
    int first_row;
  };

  static SB_INLINE int thread() { return static_cast<int>(threadIdx.x % core::warpgroup_threads); }

  template <class Visit>
  static SB_INLINE void for_each_item(const PrefillParams& p, Visit visit) {
    for (u32 item = blockIdx.x; item < p.items.count; item += gridDim.x) {
      const Items::Place place = p.items.at(item);
      const recurrent::Span span = p.operands.sequences.span(place.outer);
      if (span.length > 0) visit(Item{span, place.outer, place.head, place.part * C.rows});
    }
  }

  static SB_INLINE void load_chunks(const PrefillParams& p, Ring ring) {
    for_each_item(p, [&](const Item& item) {
      if (item.span.padding()) return;
      const int first_tile = p.operands.sequences.first_tile(item.index, chunk_tokens);
      const int batch = static_cast<int>(item.span.batch);
      const int key_head = item.head / p.operands.ratio;
#pragma unroll 1
      for (int start = 0; start < item.span.length; start += chunk_tokens) {
        const Stage stage = {ring.address()};
        const int token = item.span.first + start;
        const u8* record = p.record(first_tile + start / chunk_tokens, item.head);
        ring.fill(C.record_offset() + Record::bytes, [&](u32 barrier) {
          stage.keys().template load<1>(p.k, {batch, token, key_head, 0}, barrier);
          stage.queries().template load<1>(p.q, {batch, token, key_head, 0}, barrier);
          stage.values().template load<1>(p.v, {batch, token, item.head, item.first_row}, barrier);
#pragma unroll
          for (int step = 0; step < chunk_steps; ++step) {
            const int begin = Record::packed_offset(step, step);
            const int end = step + 1 < chunk_steps ? Record::packed_offset(step + 1, step + 1) : Record::bytes;
            ptx::bulk_load(stage.record() + Record::whole_offset(step, step), record + begin, end - begin, barrier);
          }
        });
      }
    });
  }

  /// Issues sums (+)= a · triangleᵀ. The descriptor's fields are those of `core::Tile`, with no swizzle.
  static SB_INLINE void times_triangle(Sums& sums, Operand a, u32 triangle, bool accumulate) {
    const u32 start = triangle / 16 & 0x3fff;
    const auto descriptor = [&](int step) -> ptx::Descriptor {
      return {start + (Record::whole_offset(0, step) / 16 | Record::quarter_bytes / 16 << 16), Record::row_pitch / 16};
    };
    a.multiply(sums, descriptor, accumulate);
  }

  /// The lane's address for moving a step of the warp's sums to or from a tile of v or the output, transposed.
  static SB_INLINE u32 transposed_part(int warp, int step) {
    const int lane = core::lane_index();
    return C.value_tile().offset(lane / 16 * 8 + lane % 8, 32 * warp + lane / 8 % 2 * 16) +
           16 * step * C.value_tile().row_bytes();
  }

  /// Rows past a sequence's end belong to another, and a NaN in their k or v would survive a factor of 0.
  static SB_INLINE void clear_tail(Stage stage, int count) {
    constexpr int bytes = C.key_tile().bytes() + C.value_tile().bytes();
#pragma unroll 1
    for (int byte = 16 * thread(); byte < bytes; byte += 16 * core::warpgroup_threads) {
      if (byte / 128 % chunk_tokens >= count) ptx::fill_16_bytes(stage.keys().address + byte, 0);
    }
    ptx::fence_async_proxy();
    ptx::barrier_sync(carriers, core::warpgroup_threads);
  }

  /// Hands S over, and issues S Kᵀ. The widest state is rounded a part at a time, for want of registers.
  static SB_INLINE void recall(Sums& sums, const State& state, Stage stage) {
    constexpr int steps = key_steps > 8 ? 4 : key_steps;
    SharedState::wait_until_empty();
#pragma unroll
    for (int first = 0; first < key_steps; first += steps) {
      if (first > 0) ptx::wgmma_wait<0>();
      auto rounded = Fragments<C.input, steps>::of([&](int i) { return state[8 * first + i]; });
      SharedState::write(rounded, first);
      rounded.multiply(sums, [&](int step) { return stage.keys().along_rows(first + step); }, first > 0);
    }
    SharedState::publish();
  }

  static SB_INLINE void advance(State& state, Stage stage, int warp) {
    Sums sums;  // S Kᵀ, and then U
    recall(sums, state, stage);
    // The branch keeps ptxas from putting this off until the next product waits for it.
    if (const float decay = ptx::load_f32(stage.factors(Record::decay).address); decay != 1) {
#pragma unroll
      for (float& entry : state) entry *= decay;
    }
    ptx::pin(state);
    Operand values;
#pragma unroll
    for (int step = 0; step < chunk_steps; ++step) {
      ptx::load_transposed_matrices(stage.values().address + transposed_part(warp, step), values.words[step]);
    }
    const ColumnFactors<> key_factors(stage.factors(Record::key_factors));
    ptx::wgmma_wait<0>();
    ptx::pin(sums);

    const auto residual = [&](int i) { return __fmaf_rn(-key_factors[i], sums[i], values[i]); };
    times_triangle(sums, Operand::of(residual), stage.record() + Record::solver, false);
    const ColumnFactors<> carry_factors(stage.factors(Record::carry_factors));
    SharedCorrections::wait_until_empty();
    ptx::wgmma_wait<0>();
    ptx::pin(sums);

    Operand carried = Operand::of([&](int i) { return sums[i] * carry_factors[i]; });
    carried.template multiply<true>(state, [&](int step) { return stage.keys().down_columns(step); }, true);
    SharedCorrections::write(Operand::of([&](int i) { return sums[i]; }));
    SharedCorrections::publish();
    ptx::wgmma_wait<0>();
    ptx::pin(state);
  }

  /// Calls `visit(i, address)` for `state[i]` and the next, in the sequence's slot.
  template <class Visit>
  static SB_INLINE void for_own_pairs(const PrefillParams& p, const Item& item, int warp, Visit visit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u8* row = recurrent::at(p.operands.sequences.state, item.span.slot, item.head,
                              item.first_row + row_of(warp, 2 * half), size_of(C.state));
#pragma unroll
      for (int i = 0; i < C.key_dim / 8; ++i)
        visit(4 * i + 2 * half, row + (column_of(0) + i64{8} * i) * size_of(C.state));
    }
  }

  static SB_INLINE void carry(const PrefillParams& p, Ring ring, int warp) {
    using Pair = recurrent::Packed<C.state, 2>;
    for_each_item(p, [&](const Item& item) {
      if (item.span.padding()) return;
      State state = {};
      if (item.span.has_state) {
        for_own_pairs(p, item, warp, [&](int i, const u8* from) {
          const Pair pair = Pair::load(from);
          state[i] = pair[0];
          state[i + 1] = pair[1];
        });
      }
#pragma unroll 1
      for (int left = item.span.length; left > 0; left -= chunk_tokens) {
        const Stage stage = {ring.address()};
        ring.wait_until_full();
        if (left < chunk_tokens) clear_tail(stage, left);
        advance(state, stage, warp);
        ring.release_and_advance();
      }
      if (!p.operands.sequences.update_state) return;
      for_own_pairs(p, item, warp, [&](int i, u8* to) { Pair::of([&](int j) { return state[i + j]; }).store(to); });
    });
  }

  static SB_INLINE Operand find_output(Ring& ring) {
    const Stage stage = {ring.address()};
    ring.wait_until_full();
    Sums out;
    SharedState::take().multiply(out, [&](int step) { return stage.queries().along_rows(step); }, false);
    const ColumnFactors<> query_factors(stage.factors(Record::query_factors));
    ptx::wgmma_wait<0>();
    ptx::pin(out);
#pragma unroll
    for (int i = 0; i < chunk_tokens / 2; ++i) out[i] *= query_factors[i];
    times_triangle(out, SharedCorrections::take(), stage.record() + Record::scores, true);
    ptx::wgmma_wait<0>();
    ptx::pin(out);
    ring.release_and_advance();
    return Operand::of([&](int i) { return out[i]; });
  }

  /// Through shared memory, for the transposition. TMA could not stop at a packed sequence's end.
  static SB_INLINE void store(const PrefillParams& p, const Item& item, int start, const Operand& out, u32 tile,
                              int warp) {
    ptx::barrier_sync(readers, core::warpgroup_threads);
#pragma unroll
    for (int step = 0; step < chunk_steps; ++step)
      ptx::store_transposed_matrices(tile + transposed_part(warp, step), out.words[step]);
    ptx::barrier_sync(readers, core::warpgroup_threads);

    const int column = thread() % 8 * 8;
#pragma unroll
    for (int step = 0; step < chunk_steps; ++step) {
      const int token = 16 * step + thread() / 8;
      if (start + token >= item.span.length) break;
      recurrent::Packed<C.input, 8> piece;
      ptx::load_u32x4(tile + C.value_tile().offset(token, 2 * column), piece.words);
      u8* to = recurrent::at(p.operands.out, item.span.batch, item.span.first + start + token, item.head, 2) +
               i64{2} * (item.first_row + column);
      if (p.aligned) {
        piece.store(to);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) reinterpret_cast<u16*>(to)[i] = static_cast<u16>(piece.code(i));
      }
    }
  }

  static SB_INLINE void read(const PrefillParams& p, Ring ring, u32 tile, int warp) {
    SharedState::release();
    SharedCorrections::release();
    for_each_item(p, [&](const Item& item) {
#pragma unroll 1
      for (int start = 0; start < item.span.length; start += chunk_tokens) {
        store(p, item, start, item.span.padding() ? Operand{} : find_output(ring), tile, warp);
      }
    });
  }

  static SB_INLINE void set_up(const PrefillParams& p, const Ring& ring) {
#pragma unroll 1
    for (int byte = 16 * static_cast<int>(threadIdx.x); byte < Record::whole_factors; byte += 16 * C.threads) {
#pragma unroll
      for (int i = 0; i < C.stages(); ++i)
        ptx::fill_16_bytes(Stage{ring.address() + i * C.stage_bytes()}.record() + byte, 0);
    }
    ptx::fence_async_proxy();
    if (threadIdx.x != 0) return;
    ptx::prefetch(p.q);
    ptx::prefetch(p.k);
    ptx::prefetch(p.v);
    ring.init(2 * core::warpgroup_warps);
  }
};

template <SweepConfig C>
__global__ void __launch_bounds__(C.threads, 1) sweep(const __grid_constant__ PrefillParams p) {
  using Body = Sweep<C>;
  const u32 shared = ptx::shared_base();
  const typename Body::Ring ring(shared, shared + C.barrier_offset());
  const auto consume = [&](int warp) {
    if (warp < core::warpgroup_warps) return Body::carry(p, ring, warp);
    Body::read(p, ring, shared + C.out_offset(), warp - core::warpgroup_warps);
  };
  core::run_roles<1, 2, 232>([&] { Body::set_up(p, ring); }, [&](int) { Body::load_chunks(p, ring); }, consume);
}

}  // namespace samebits::ops::gdn
