#include "emulator/tensor_core.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "cpu/formats.h"
#include "emulator/chip.h"
#include "emulator/tma.h"

namespace samebits::emulated {
namespace {

using core::MmaKind;

constexpr u32 lanes = 128;
constexpr u32 columns = 512;
constexpr u32 garbage = ~0U;

constexpr u32 bits(u64 word, int first, int count) { return static_cast<u32>(word >> first) & ((1U << count) - 1); }

u32* cells(Block& block, u32 address, u32 lane, u32 count) {
  const u32 column = bits(address, 0, 16);
  lane += address >> 16;
  require(lane < lanes && column >= columns - block.tmem_columns && column + count <= columns,
          "a bad address in tensor memory");
  return &block.tensor[lane * columns + column];
}

/// The mask of the blocks that the calling thread issues for.
u32 group(bool paired) {
  require(paired == my_block().paired, "a kernel mixes groups of one block and of two");
  require(!paired || my_block().rank % 2 == 0, "a pair's odd block issues");
  return (paired ? 3 : 1) << my_block().rank;
}

/// Allocating and freeing take a whole warp of each block.
void meet_group(bool paired) {
  meet();
  if (!paired) return;
  Meeting& pair = my_block().cluster.pairs.at(my_block().rank / 2);
  pair.wait(pair.arrive(64));
}

void run_products(Block& block) {
  block.tensor_core.later([&block] {
    block.products.front()();
    block.products.pop_front();
    if (!block.products.empty()) run_products(block);
  });
}

void issue(Task task) {
  my_block().products.push_back(std::move(task));
  if (my_block().products.size() == 1) run_products(my_block());
}

template <DType Type>
void widen_chunk(const u8* from, float* to, std::size_t stride) {
  for (int i = 0; i < 16 / size_of(Type) * values_in(Type); ++i, to += stride) {
    if constexpr (size_of(Type) == 2) {
      *to = cpu::load(from, Type, i);
    } else {
      static constexpr auto table = [] {
        std::array<float, 256> all = {};
        for (u32 code = 0; code < 256; ++code) all[code] = cpu::widen(Type, code);
        return all;
      }();
      *to = table[Type == DType::e2m1x2 ? bits(from[i / 2], i % 2 * 4, 4) : from[i]];
    }
  }
}

/// Of 16 bytes.
void widen_chunk(DType type, const u8* from, float* to, std::size_t stride) {
  switch (type) {
    case DType::bf16: return widen_chunk<DType::bf16>(from, to, stride);
    case DType::f16: return widen_chunk<DType::f16>(from, to, stride);
    case DType::e4m3: return widen_chunk<DType::e4m3>(from, to, stride);
    case DType::e5m2: return widen_chunk<DType::e5m2>(from, to, stride);
    default: return widen_chunk<DType::e2m1x2>(from, to, stride);
  }
}

/// The bytes of K that a product takes from each row. Each kind has its own bits for that, after CUTLASS's sm_107
/// descriptors. For FP4, bit 31 alone asks for 48 bytes, which no kernel does.
u32 depth_bytes(const Product& p) {
  const u32 field = p.kind < MmaKind::mxf8    ? bits(p.instruction, 29, 1)
                    : p.kind == MmaKind::mxf8 ? bits(p.instruction, 31, 1) + 2 * bits(p.instruction, 3, 1)
                                              : bits(p.instruction, 3, 1) + 2 * bits(p.instruction, 31, 1);
  require(field == 0 || (field == 1 && p.kind != MmaKind::f16 && chip.traits.arch->double_k),
          "a product has a depth that this architecture lacks");
  return 32 << field;
}

/// One operand's part in one block. It holds `values[k][row]` for one product.
class Operand {
 public:
  /// The instruction descriptor has b's fields beside a's.
  Operand(const Product& p, bool is_b) : p_(p), is_b_(is_b), bytes_(depth_bytes(p)) {
    using enum DType;
    const u32 code = bits(p.instruction, is_b ? 10 : 7, 3);
    const bool fp4 = p.kind == MmaKind::mxf4 || p.kind == MmaKind::nvf4;
    require(fp4 ? code == 1 && !mn_major() : code < 2, "a product has a bad type");
    type_ = fp4 ? e2m1x2 : p.kind == MmaKind::f16 ? (code == 0 ? f16 : bf16) : (code == 0 ? e4m3 : e5m2);
  }

  [[nodiscard]] u32 depth() const { return bytes_ / size_of(type_) * values_in(type_); }

  /// Reads `count` rows, which are the product's from `first` on.
  void read(Block& block, u32 first, u32 count) {
    const bool by_k = mn_major();
    const u32 per_chunk = depth() / (bytes_ / 16);
    for (u32 line = 0; line < (by_k ? depth() : count); ++line) {
      for (u32 start = 0; start < (by_k ? count : depth()); start += per_chunk) {
        const u8* from = chunk(block, line, start / per_chunk * 16);
        float* to = by_k ? &values[line][first + start] : &values[start][first + line];
        widen_chunk(type_, from, to, by_k ? 1 : row_length);
      }
    }
  }

  /// A row's scales lie in its lane of each 32, and its column of each 32 rows. The four copies must agree. Those past
  /// the fourth lie 4 columns on.
  void scale(Block& block, u32 rows) {
    const u32 length = p_.kind == MmaKind::nvf4 ? 16 : 32;
    const u32 count = depth() / length;
    const u32 first_byte = bits(p_.instruction, is_b_ ? 4 : 29, 2);
    const DType type = bits(p_.instruction, 23, 1) == 1 ? DType::e8m0 : DType::e4m3;
    require(first_byte % count == 0 && (type == DType::e8m0 || p_.kind == MmaKind::nvf4), "a product has bad scales");
    for (u32 row = 0; row < rows; ++row) {
      for (u32 byte = first_byte, k = 0; byte < first_byte + count; ++byte) {
        const u32 address = (is_b_ ? p_.b_scales : p_.a_scales) + row / 32 + byte / 4 * 4;
        const auto copy = [&](u32 quarter) { return *cells(block, address, 32 * quarter + row % 32, 1); };
        const u32 word = copy(0);
        require(copy(1) == word && copy(2) == word && copy(3) == word, "the copies of a scale differ");
        const float factor = std::abs(cpu::widen(type, word >> byte % 4 * 8 & 0xFF));
        for (const u32 end = k + length; k < end; ++k) values[k][row] *= factor;
      }
    }
  }

  static constexpr std::size_t row_length = 256 + 16;  // the padding is for the host's cache
  float values[128][row_length];

 private:
  [[nodiscard]] bool mn_major() const { return bits(p_.instruction, is_b_ ? 16 : 15, 1) == 1; }

  /// The manual's canonical layouts with a swizzle. A line is a row, or in an MN-major operand one value of K.
  const u8* chunk(Block& block, u32 line, u32 byte) const {
    if (!is_b_ && p_.a_in_tensor) return reinterpret_cast<const u8*>(cells(block, p_.a, line, bytes_ / 4)) + byte;
    const u64 descriptor = is_b_ ? p_.b : p_.a;
    require(bits(descriptor, 46, 16) == 1 && descriptor >> 62 != 0, "a bad descriptor");
    const u32 width = 256 >> (descriptor >> 62);
    require(mn_major() || bytes_ <= width, "a product's K is wider than its operand's swizzle");
    const u32 address =
        16 * (bits(descriptor, 0, 16) + line / 8 * bits(descriptor, 32, 14) + byte / width * bits(descriptor, 16, 16)) +
        line % 8 * width + byte % width;
    return block.async_chunk(swizzled(address, width));
  }

  const Product& p_;
  bool is_b_;
  u32 bytes_;
  DType type_;
};

/// Each block has its own rows of `a` and of the sums, its share of b's rows, and all of b's scales.
void compute(const Product& p, Cluster& cluster, u32 ranks, u32 n) {
  cluster.for_each(ranks, [&](Block& block) {
    Operand a(p, false);
    Operand b(p, true);
    a.read(block, 0, lanes);
    const u32 share = p.paired ? n / 2 : n;
    cluster.for_each(ranks, [&](Block& holder) { b.read(holder, p.paired ? holder.rank % 2 * share : 0, share); });
    if (p.kind >= MmaKind::mxf8) {
      a.scale(block, lanes);
      b.scale(block, n);
    }
    for (u32 row = 0; row < lanes; ++row) {
      u32* to = cells(block, p.d, row, n);
      for (u32 first = 0; first < n; first += 16) {
        float sums[16] = {};
        if (p.accumulate) std::memcpy(sums, to + first, sizeof sums);
        for (u32 k = 0, depth = a.depth(); k < depth; ++k) {
#pragma omp simd
          for (std::size_t j = 0; j < 16; ++j) sums[j] += a.values[k][row] * b.values[k][first + j];
        }
        std::memcpy(to + first, sums, sizeof sums);
      }
    }
  });
}

/// Starts a warp's load or store of `count` lanes.
void enter(u32 address, u32 count) {
  require(meet(address)[0] == address, "a warp's lanes name different addresses");
  require((address >> 16) / 32 == me().index / 32 % 4 && (address >> 16) % count == 0,
          "a warp reaches for another's lanes");
  require(!me().owes_fence_after, "tensor memory is used without a fence");
  me().owes_fence_before = true;
}

/// `cell(i)` is where value i comes from.
void load(std::span<float> values, const auto& cell) {
  std::vector<u32> words(values.size());
  for (u32 i = 0; i < words.size(); ++i) words[i] = *cell(i);
  std::ranges::fill(values, NAN);
  me().loads.emplace_back([values, cell, words = std::move(words)] {
    for (u32 i = 0; i < words.size(); ++i) {
      require(*cell(i) == words[i], "tensor memory changes under a load");
      values[i] = std::bit_cast<float>(words[i]);
    }
  });
}

}  // namespace

void allocate(bool paired, u32 slot, u32 count) {
  require(std::has_single_bit(count) && count >= 32 && count <= columns, "a bad number of columns is allocated");
  meet_group(paired);
  Block& block = my_block();
  if (block.tensor.empty()) block.tensor.assign(std::size_t{lanes} * columns, garbage);
  block.tmem_columns = count;
  block.paired = paired;
  const u32 address = columns - count;
  std::memcpy(block.at(block.own_offset(slot), 4), &address, 4);
}

void deallocate(bool paired, u32 address, u32 count) {
  Block& block = my_block();
  require(paired == block.paired && count == block.tmem_columns && address == columns - count,
          "what is freed was not allocated");
  meet_group(paired);
  block.tmem_columns = 0;
  block.tensor = std::vector<u32>();
}

void multiply(const Product& p) {
  const u32 ranks = group(p.paired);
  const u32 n = 8 * bits(p.instruction, 17, 6);
  require(16 * bits(p.instruction, 24, 5) == (p.paired ? 256 : 128) && n % 16 == 0 && n > 0 && n <= 256,
          "a product has a bad shape");
  require(p.kind >= MmaKind::mxf8 || bits(p.instruction, 4, 2) == 1, "a product's sums are not FP32");
  require(!me().owes_fence_after, "a product is issued without a fence");
  Cluster& cluster = my_block().cluster;
  cluster.for_each(ranks, [&](Block& block) {
    for (u32 row = 0; row < lanes && !p.accumulate; ++row) std::fill_n(cells(block, p.d, row, n), n, garbage);
  });
  issue([p, &cluster, ranks, n] { compute(p, cluster, ranks, n); });
}

void copy_to_every_warp(bool paired, u32 to, u64 from) {
  require(!me().owes_fence_after && from >> 46 == 1, "a copy to tensor memory lacks a fence, or is swizzled");
  my_block().cluster.for_each(group(paired), [&](Block& block) {
    for (u32 lane = 0; lane < lanes; ++lane) std::fill_n(cells(block, to, lane, 4), 4, garbage);
    issue([&block, to, from] {
      for (u32 lane = 0; lane < lanes; ++lane) {
        const u32 chunk = bits(from, 0, 16) + lane % 32 / 8 * bits(from, 32, 14) + lane % 8;
        std::memcpy(cells(block, to, lane, 4), block.async_chunk(16 * chunk), 16);
      }
    });
  });
}

void commit(bool paired, u32 barrier, u32 ranks) {
  group(paired);
  issue([&own = my_block(), offset = my_block().own_offset(barrier), ranks] {
    own.cluster.for_each(ranks, [&](Block& block) {
      own.tma.later([&block, offset] {
        block.mbarrier(offset).unawaited_commit = true;
        block.mbarrier(offset).signal(1, 0);
      });
    });
  });
}

void load_row(std::span<float> values, u32 address) {
  enter(address, 32);
  load(values, [row = cells(my_block(), address, me().index % 32, values.size())](u32 i) { return row + i; });
}

void load_fragment(std::span<float> values, u32 address) {
  enter(address, 16);
  const u32 lane = me().index % 32;
  const u32* upper = cells(my_block(), address, lane / 4, 2 * values.size());
  load(values, [=](u32 i) { return &upper[i / 2 % 2 * 8 * columns + i / 4 * 8 + lane % 4 * 2 + i % 2]; });
}

void store_row(u32 address, std::span<const u32> words) {
  enter(address, 32);
  u32* to = cells(my_block(), address, me().index % 32, words.size());
  std::fill_n(to, words.size(), garbage);
  me().stores.emplace_back([to, copy = std::vector(words.begin(), words.end())] { std::ranges::copy(copy, to); });
}

}  // namespace samebits::emulated
