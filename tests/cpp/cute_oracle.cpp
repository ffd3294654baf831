// Holds Blackwell's descriptors and layouts to CuTe's. It prints a line for each: a name, our value and CuTe's.
// tests/python/test_cute_oracle.py builds and runs it, since CuTe comes from a wheel.
#include <cstdio>
#include <cute/tensor.hpp>
//
#include <cute/atom/copy_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

#include "device/core/descriptors.h"

namespace {

namespace core = samebits::core;
namespace UMMA = cute::UMMA;
using cute::Int;
using samebits::DType;
using samebits::u64;
using UMMA::Major;

void report(const char* name, u64 ours, u64 theirs) { std::printf("\n= %s %lx %lx\n", name, ours, theirs); }

template <core::Mma Op, class A, class B, class Scale = void>
void instruction() {
  constexpr Major a = Op.a_transposed ? Major::MN : Major::K;
  constexpr Major b = Op.b_transposed ? Major::MN : Major::K;
  static_assert(Op.valid());
  if constexpr (Op.scaled()) {
    auto theirs = UMMA::make_instr_desc_block_scaled<A, B, float, Scale, Op.m, Op.n, a, b>();
    for (unsigned byte = 0; byte < 4; byte += Op.step_scales()) {
      // CuTe carries a scale's byte in the top two bits of its address.
      const u64 with_bytes = UMMA::make_runtime_instr_desc_block_scaled<>(theirs, byte << 30, (3 - byte) << 30) >> 32;
      report("scaled_instruction", core::instruction_descriptor<Op>(byte, 3 - byte), with_bytes);
    }
  } else {
    report("instruction", Op.descriptor(), UMMA::make_instr_desc<A, B, float, Op.m, Op.n, a, b>().desc_);
  }
}

alignas(1024) char memory[1 << 16];

/// On a host CuTe leaves the address 0, so a step's distance from the tile's start comes from its layout.
template <Major Order, class T, core::TileShape Tile, class Atom>
void operand() {
  constexpr bool k_major = Order == Major::K;
  constexpr int step_k = core::mma_step_bytes / sizeof(T);
  constexpr int mn = k_major ? Tile.rows : Tile.columns;
  constexpr int k = k_major ? Tile.columns : Tile.rows;
  // Either way a panel is whole before the next starts.
  using PanelsLast = std::conditional_t<k_major, cute::Step<Int<1>, Int<2>>, cute::Step<Int<2>, Int<1>>>;
  const auto layout = cute::tile_to_shape(Atom{}, cute::Shape<Int<mn>, Int<k>>{}, PanelsLast{});
  auto tensor = cute::make_tensor(cute::make_smem_ptr(reinterpret_cast<T*>(memory)), layout);
  const auto offset = [&](int i, int j) { return static_cast<u64>(reinterpret_cast<char*>(&tensor(i, j)) - memory); };
  const u64 first = UMMA::make_umma_desc<Order>(
      cute::local_tile(tensor, cute::Shape<Int<mn>, Int<step_k>>{}, cute::make_coord(0, 0)));
  for (int step = 0; step < k / step_k; ++step) {
    const core::SharedDescriptor ours = k_major ? core::k_major<Tile>(0, step) : core::mn_major<Tile>(0, step);
    report(k_major ? "along_rows" : "down_columns", ours.bits(), first + offset(0, step * step_k) / 16);
  }
  for (int i = 0; i < mn; i += 7) {
    const int j = i * 5 % k;
    report("element", k_major ? core::offset_in<Tile>(i, j * sizeof(T)) : core::offset_in<Tile>(j, i * sizeof(T)),
           offset(i, j));
  }
}

template <int BlockLength>
void scales() {
  const auto layout = cutlass::detail::Sm1xxBlockScaledConfig<BlockLength>::tile_atom_to_shape_SFA(
      cute::make_shape(128, 128, 16 * BlockLength, 1));
  for (int row = 0; row < core::scale_tile_rows; ++row) {
    const int scale = row * 3 % 16;
    report("scale", scale / 4 * core::scale_tile_bytes + core::scale_word_offset(row) + scale % 4,
           layout(row, scale * BlockLength, 0));
  }
}

void scale_tile() {
  const auto rows = cute::make_tensor(cute::make_smem_ptr(reinterpret_cast<cute::uint8_t*>(memory)),
                                      cute::Layout<cute::Shape<Int<32>, Int<16>>, cute::Stride<Int<16>, Int<1>>>{});
  report("scale_tile", core::scale_tile(0).bits(), UMMA::make_umma_desc<Major::K>(rows));
}

/// The epilogue takes sum i of lane l for row l / 4 + 8 (i / 2 % 2), and column 8 (i / 4) + 2 (l % 4) + i % 2.
void fragment() {
  using Load = cute::Copy_Traits<cute::SM100_TMEM_LOAD_16dp256b8x>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 32; ++i) {
      const u64 bit = Load::ValID{}(Load::DstLayout{}(lane, 32 * i));
      report("fragment", core::tmem_offset(lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2), bit / 32);
    }
  }
}

}  // namespace

int main() {
  using enum core::MmaKind;
  using Bf16 = cutlass::bfloat16_t;
  using F16 = cutlass::half_t;
  using E4m3 = cutlass::float_e4m3_t;
  using E5m2 = cutlass::float_e5m2_t;
  using E2m1 = cutlass::float_e2m1_t;
  using E8m0 = cutlass::float_ue8m0_t;
  instruction<{f16, DType::bf16, DType::bf16, 256, 256}, Bf16, Bf16>();
  instruction<{f16, DType::f16, DType::f16, 128, 64, false, true}, F16, F16>();
  instruction<{f8, DType::e4m3, DType::e5m2, 128, 128, true, false}, E4m3, E5m2>();
  instruction<{f8, DType::e5m2, DType::e4m3, 256, 64}, E5m2, E4m3>();
  instruction<{mxf8, DType::e5m2, DType::e4m3, 256, 128}, E5m2, E4m3, E8m0>();
  instruction<{mxf8, DType::e4m3, DType::e5m2, 128, 128, false, true}, E4m3, E5m2, E8m0>();
  instruction<{mxf4, DType::e2m1x2, DType::e2m1x2, 128, 128}, E2m1, E2m1, E8m0>();
  instruction<{nvf4, DType::e2m1x2, DType::e2m1x2, 256, 128}, E2m1, E2m1, cutlass::float_ue4m3_t>();

  operand<Major::K, Bf16, {DType::bf16, 128, 128}, UMMA::Layout_K_SW128_Atom<Bf16>>();
  operand<Major::K, E4m3, {DType::e4m3, 32, 128}, UMMA::Layout_K_SW128_Atom<E4m3>>();
  operand<Major::K, E4m3, {DType::e4m3, 128, 64}, UMMA::Layout_K_SW64_Atom<E4m3>>();
  operand<Major::K, E4m3, {DType::e4m3, 128, 32}, UMMA::Layout_K_SW32_Atom<E4m3>>();
  operand<Major::MN, Bf16, {DType::bf16, 64, 256}, UMMA::Layout_MN_SW128_Atom<Bf16>>();
  operand<Major::MN, Bf16, {DType::bf16, 64, 64}, UMMA::Layout_MN_SW128_Atom<Bf16>>();
  operand<Major::MN, E4m3, {DType::e4m3, 128, 128}, UMMA::Layout_MN_SW128_Atom<E4m3>>();
  operand<Major::MN, E4m3, {DType::e4m3, 128, 64}, UMMA::Layout_MN_SW64_Atom<E4m3>>();

  scales<32>();
  scales<16>();
  scale_tile();
  fragment();
}
