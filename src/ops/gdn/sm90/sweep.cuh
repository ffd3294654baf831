// The half of a prefill that carries the state. Rows of the state don't meet, so a block takes 64 of them from a
// sequence's first chunk to its last, and every product has those rows on its left and tokens across:
//
//   R = Vᵀ − S Kᵀ · key_factors      U = R · solverᵀ      S ← decay · S + U · carry_factors · K
//   outᵀ = S Qᵀ · query_factors + U · scoresᵀ
//
// The consumer warpgroup keeps S in its accumulators. Each product of the first line waits for the one before, and that
// chain is the kernel's time, so those of the second are issued in its gaps. One warp loads, and two store.
#pragma once

#include "device/core/ring.cuh"
#include "device/ptx/exchange.cuh"
#include "device/ptx/global.cuh"
#include "ops/gdn/common/slice.cuh"
#include "ops/gdn/sm90/fragments.cuh"

namespace samebits::ops::gdn::sm90 {

template <SweepConfig C>
struct Sweep {
  static_assert(core::fits_shared_memory<C.shared().bytes>() && C.stages() >= 2);

  using KeyTile = core::SharedTile<C.key_tile()>;
  using ValueTile = core::SharedTile<C.value_tile()>;
  using State = float[C.key_dim / 2];
  using Sums = float[chunk_tokens / 2];
  using Operand = Fragments<C.input>;
  using Ring = core::Ring<C.stages(), C.stage_bytes(), false>;
  static constexpr int key_steps = C.key_dim / 16;

  static constexpr int storer_threads = 2 * core::warp_threads;

  // Named barriers. The last two guard the tile of output.
  static constexpr int among_consumers = 1;
  static constexpr int out_full = 2;
  static constexpr int out_empty = 3;
  static constexpr int out_threads = core::warpgroup_threads + storer_threads;

  struct Stage {
    u32 address;

    [[nodiscard]] SB_INLINE KeyTile queries() const { return {address}; }
    [[nodiscard]] SB_INLINE KeyTile keys() const { return {address + C.key_tile().bytes()}; }
    [[nodiscard]] SB_INLINE ValueTile values() const { return {address + 2 * C.key_tile().bytes()}; }
    [[nodiscard]] SB_INLINE u32 record() const { return address + C.record_offset(); }
    [[nodiscard]] SB_INLINE Factors factors(int part) const { return {record() + Record::whole_factors + part}; }
  };

  static SB_INLINE int thread() { return static_cast<int>(threadIdx.x % core::warpgroup_threads); }

  /// Waits for the record of `tile`, and returns the first later one that may be unwritten. A lane looks at each.
  static SB_INLINE int wait_for_record(const PrefillParams& p, int tile, int end, int head) {
    const int own = tile + core::lane_index();
    for (ptx::SpinTimeout timeout;; timeout.tick()) {
      const u32 done =
          __ballot_sync(core::all_lanes, own < end && ptx::load_acquire(p.progress(own, head)) != unwritten);
      if (done % 2 == 0) continue;
      __syncwarp();
      ptx::fence_async_proxy_global();
      return tile + __clz(static_cast<int>(__brev(~done)));
    }
  }

  static SB_INLINE void load_chunks(const PrefillParams& p, Ring ring) {
    for_each_slice(p, [&](const Slice& item) {
      if (item.span.padding()) return;
      const int first_tile = p.operands.sequences.first_tile(item.index, chunk_tokens);
      const int batch = static_cast<int>(item.span.batch);
      const int key_head = item.head / p.operands.ratio;
      const int end = first_tile + ceil_div(item.span.length, chunk_tokens);
      int pending = p.overlapped ? first_tile : end;
#pragma unroll 1
      for (int tile = first_tile, token = item.span.first; tile < end; ++tile, token += chunk_tokens) {
        if (tile == pending) pending = wait_for_record(p, tile, end, item.head);
        const Stage stage = {ring.address()};
        const u8* record = p.record(tile, item.head);
        ring.fill(C.record_offset() + Record::bytes, [&](u32 barrier) {
          stage.keys().template load<1>(p.k, {batch, token, key_head, 0}, barrier);
          stage.queries().template load<1>(p.q, {batch, token, key_head, 0}, barrier);
          if (p.overlapped && item.first_row == 0) ptx::raise_flag(p.progress(tile, item.head), taken);
          stage.values().template load<1>(p.v, {batch, token, item.head, item.first_row}, barrier, {},
                                          ptx::l2_policy(true));
#pragma unroll
          for (int step = 0; step < chunk_steps; ++step) {
            const int begin = Record::packed_offset(step, step);
            const int stop = step + 1 < chunk_steps ? Record::packed_offset(step + 1, step + 1) : Record::bytes;
            ptx::bulk_load(stage.record() + Record::whole_offset(step, step), record + begin, stop - begin, barrier);
          }
        });
      }
    });
  }

  /// Describes each step of a triangle. The fields are those of `core::SharedTile`, with no swizzle.
  static SB_INLINE auto steps_of(u32 triangle) {
    return [start = triangle / 16 & 0x3fff](int step) -> ptx::Descriptor {
      return {start + (Record::whole_offset(0, step) / 16 | Record::quarter_bytes / 16 << 16), Record::row_pitch / 16};
    };
  }

  static SB_INLINE auto steps_of(KeyTile tile, int first) {
    return [=](int step) { return tile.k_major(first + step); };
  }

  /// Takes a state through one sequence.
  class Consumer {
   public:
    SB_INLINE Consumer(State& state, Ring& ring, int warp) : state_(state), ring_(ring), warp_(warp) {}

    SB_INLINE void run(int length) {
      open(length);
      read_state();
      wait<0>(sums_);  // or else ptxas serializes every product
      decay();
#pragma unroll 1
      for (int left = length - chunk_tokens; left > 0; left -= chunk_tokens) {
        correct();
        update();
        const u32 last = ring_.empty_barrier();
        ring_.advance();
        open(left);
        if constexpr (holds_state) {
          wait<1>(state_);
          read_state();
          wait<1>(out_);
          stage_output(last);
        } else {
          wait<0>(state_, out_);
          stage_output(last);
          read_state();
        }
        decay();
      }
      correct();
      update();
      wait<0>(state_, out_);
      stage_output(ring_.empty_barrier());
      ring_.advance();
    }

   private:
    /// Whether there are registers to keep all of the rounded state, and so to put S Qᵀ off until the gaps.
    static constexpr bool holds_state = key_steps <= 8;
    static constexpr int part_steps = holds_state ? key_steps / 2 : 4;
    using Part = Fragments<C.input, part_steps>;

    [[nodiscard]] SB_INLINE Stage stage() const { return {ring_.address()}; }

    SB_INLINE void open(int tokens) {
      ring_.wait_until_full();
      if (tokens < chunk_tokens) {
        clear_tail<core::warpgroup_threads>(stage().keys().address, C.key_tile().bytes() + C.value_tile().bytes(),
                                            tokens, among_consumers);
      }
      decay_ = ptx::load_f32(stage().factors(Record::decay).address);
    }

    /// Issues S Kᵀ, and for a wide state S Qᵀ.
    SB_INLINE void read_state() {
      const auto rounded = [&](int first) { return Part::of([&](int i) { return state_[8 * first + i]; }); };
      if constexpr (holds_state) {
        halves_[0] = rounded(0);
        halves_[1] = rounded(part_steps);
        halves_[1].fence_operands();
        halves_[0].start(sums_, steps_of(stage().keys(), 0), false);
        halves_[1].finish(sums_, steps_of(stage().keys(), part_steps));
      } else {
#pragma unroll
        for (int first = 0; first < key_steps; first += part_steps) {
          if (first > 0) ptx::wgmma_wait<0>();
          Part part = rounded(first);
          part.multiply(sums_, steps_of(stage().keys(), first), first > 0);
          part.multiply(out_, steps_of(stage().queries(), first), first > 0);
        }
      }
    }

    SB_INLINE void read_values() {
#pragma unroll
      for (int step = 0; step < chunk_steps; ++step) {
        ptx::ldmatrix_trans(stage().values().address + transposed_part(warp_, step), values_.words[step]);
      }
      key_factors_ = ColumnFactors<>(stage().factors(Record::key_factors));
    }

    /// Decays the state while S Kᵀ runs. The branch keeps ptxas from putting that off until the next product waits.
    SB_INLINE void decay() {
      if constexpr (holds_state) read_values();
      if (decay_ != 1) {
#pragma unroll
        for (float& entry : state_) entry *= decay_;
      }
      ptx::fence_operands(state_);
      wait<0>(sums_);
    }

    SB_INLINE void scale_output(const ColumnFactors<>& query_factors) {
      ptx::fence_operands(out_);
#pragma unroll
      for (int i = 0; i < chunk_tokens / 2; ++i) out_[i] *= query_factors[i];
    }

    /// Issues U, with half of S Qᵀ on either side.
    SB_INLINE void correct() {
      if constexpr (holds_state) halves_[0].multiply(out_, steps_of(stage().queries(), 0), false);
      if constexpr (!holds_state) read_values();
      Operand::of([&](int i) {
        return __fmaf_rn(-key_factors_[i], sums_[i], values_[i]);
      }).multiply(sums_, steps_of(stage().record() + Record::solver), false);
      if constexpr (!holds_state) scale_output(ColumnFactors<>(stage().factors(Record::query_factors)));
    }

    /// Issues the new state, and then the rest of the output.
    SB_INLINE void update() {
      const ColumnFactors<> carry_factors(stage().factors(Record::carry_factors));
      if constexpr (holds_state) halves_[1].finish(out_, steps_of(stage().queries(), part_steps));
      const ColumnFactors<> query_factors(stage().factors(Record::query_factors));
      wait<holds_state ? 1 : 0>(sums_);
      Operand::of([&](int i) {
        return sums_[i] * carry_factors[i];
      }).template multiply<true>(state_, [&](int step) { return stage().keys().mn_major(step); }, true);
      Operand corrections = Operand::of([&](int i) { return sums_[i]; });
      if constexpr (holds_state) {
        ptx::wgmma_wait<1>();
        scale_output(query_factors);
      }
      corrections.multiply(out_, steps_of(stage().record() + Record::scores), true);
    }

    /// The output goes through shared memory, for the transposition.
    SB_INLINE void stage_output(u32 empty_stage) {
      ptx::mbarrier_arrive(empty_stage);
      const Operand out = Operand::of([&](int i) { return out_[i]; });
      ptx::named_barrier_sync(out_empty, out_threads);
#pragma unroll
      for (int step = 0; step < chunk_steps; ++step) {
        ptx::stmatrix_trans(ptx::shared_base() + C.shared().out + transposed_part(warp_, step), out.words[step]);
      }
      ptx::named_barrier_arrive(out_full, out_threads);
    }

    State& state_;
    Ring& ring_;
    int warp_;
    Sums sums_;  // S Kᵀ, and then U
    Sums out_;
    Part halves_[2];
    Operand values_;
    ColumnFactors<> key_factors_;
    float decay_;
  };

  static SB_INLINE void carry(const PrefillParams& p, Ring ring, int warp) {
    for_each_slice(p, [&](const Slice& item) {
      if (item.span.padding()) return;
      State state = {};
      if (item.span.has_state) item.load<C.state>(state, p.operands.sequences, warp);
      Consumer(state, ring, warp).run(item.span.length);
      if (p.operands.sequences.update_state) item.store<C.state>(state, p.operands.sequences, warp);
    });
  }

  /// One chunk's output, or zeros for padding. TMA could not stop at a packed sequence's end.
  static SB_INLINE void store(const PrefillParams& p, const Slice& item, int start) {
    constexpr int pass_tokens = storer_threads / 8;
    const int first = thread() % storer_threads / 8;
    const int column = thread() % 8 * 8;
    recurrent::Packed<C.input, 8> pieces[chunk_tokens / pass_tokens];
    if (!item.span.padding()) {
      ptx::named_barrier_sync(out_full, out_threads);
#pragma unroll
      for (int token = 0; token < chunk_tokens; token += pass_tokens) {
        ptx::load_u32x4(
            ptx::shared_base() + C.shared().out + core::offset_in<C.value_tile()>(first + token, 2 * column),
            pieces[token / pass_tokens].words);
      }
      ptx::named_barrier_arrive(out_empty, out_threads);
    }
    const View4& out = p.operands.out;
    u16* to =
        reinterpret_cast<u16*>(recurrent::at(out, item.span.batch, item.span.first + start + first, item.head, 2)) +
        item.first_row + column;
#pragma unroll
    for (int token = 0; token < chunk_tokens; token += pass_tokens, to += pass_tokens * out.stride[1]) {
      if (start + first + token >= item.span.length) break;
      const auto& piece = pieces[token / pass_tokens];
      if (p.aligned) {
        ptx::store_streaming(to, piece.words);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) to[i] = static_cast<u16>(piece.code(i));
      }
    }
  }

  static SB_INLINE void store_chunks(const PrefillParams& p) {
    ptx::named_barrier_arrive(out_empty, out_threads);
    for_each_slice(p, [&](const Slice& item) {
#pragma unroll 1
      for (int start = 0; start < item.span.length; start += chunk_tokens) store(p, item, start);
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
    ring.init(core::warpgroup_threads);
  }
};

template <SweepConfig C>
__global__ void __launch_bounds__(C.threads, 1) gdn_sweep(const __grid_constant__ PrefillParams p) {
  using Body = Sweep<C>;
  const u32 shared = ptx::shared_base();
  const typename Body::Ring ring(shared, shared + C.shared().barriers);
  // The solver has waited for all that came before it. An overlapped sweep only has to end after the solver does.
  const auto start = [&] { p.overlapped ? ptx::pdl_launch_dependents() : ptx::pdl_wait_and_launch_dependents(); };
  const auto produce = [&](int warp) {
    start();
    warp < 2 ? Body::store_chunks(p) : Body::load_chunks(p, ring);
    if (blockIdx.x == 0) ptx::pdl_wait();
  };
  const auto consume = [&](int warp) {
    start();
    Body::carry(p, ring, warp);
  };
  core::start_roles<3, 1, 255>([&] { Body::set_up(p, ring); }, produce, consume);
}

}  // namespace samebits::ops::gdn::sm90
