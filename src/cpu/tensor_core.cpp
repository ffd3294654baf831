#include "cpu/tensor_core.h"

#include <array>
#include <bit>
#include <cmath>

#include "cpu/formats.h"
#include "cpu/machine.h"

namespace samebits::cpu {
namespace {

constexpr Encoding fp32 = encoding_of(DType::f32);

/// Terms are never aligned to an exponent below this one.
constexpr int least_alignment = -133;

int exponent_of(float value, DType type) {
  const int field = static_cast<int>(std::bit_cast<u32>(value) >> 23 & 0xFF);
  return greater(field - fp32.bias(), encoding_of(type).min_exponent());
}

/// 2^exponent.
double unit_of(int exponent) { return std::bit_cast<double>(static_cast<u64>(exponent + 1023) << 52); }

/// Toward zero, to a multiple of 2^exponent. A zero loses its sign.
double truncate(double value, int exponent) {
  return static_cast<double>(static_cast<i64>(value * unit_of(-exponent))) * unit_of(exponent);
}

/// The exact sum as an accumulator. It underflows gradually, and overflows to infinity although it is truncated. A zero
/// is +0, even where a negative sum underflows, so a block of zeros never changes an accumulator.
float to_accumulator(double sum, int sum_bits) {
  if (sum == 0) return 0;
  const int exponent = greater(std::ilogb(sum), fp32.min_exponent());
  if (exponent > fp32.bias()) return sum < 0 ? -HUGE_VALF : HUGE_VALF;
  return static_cast<float>(truncate(sum, exponent - sum_bits));
}

}  // namespace

float tensor_core_step(float accumulator, const u8* a, DType a_type, const u8* b, DType b_type) {
  if (std::isnan(accumulator)) return accumulator;
  const TensorCore core = is_fp8(a_type) ? core_fp8 : core_16_bit;

  // FP64 holds every product, and the sum of the truncated terms, exactly.
  std::array<double, core_fp8.block> products{};
  double plain_sum = accumulator;
  int alignment = accumulator != 0 ? exponent_of(accumulator, DType::f32) : least_alignment;
  for (int k = 0; k < core.block; ++k) {
    const float x = load(a, a_type, k);
    const float y = load(b, b_type, k);
    products[k] = double{x} * y;
    plain_sum += products[k];
    if (products[k] != 0) alignment = greater(alignment, exponent_of(x, a_type) + exponent_of(y, b_type));
  }
  // Infinities and NaN follow IEEE's rules. A product of finite operands is finite, however large.
  if (!std::isfinite(plain_sum)) return static_cast<float>(plain_sum);

  double sum = truncate(accumulator, alignment - core.term_bits);
  for (int k = 0; k < core.block; ++k) sum += truncate(products[k], alignment - core.term_bits);
  return to_accumulator(sum, core.sum_bits);
}

void multiply_add_portable(const Panel& a, const Panel& b, int depth, Accumulators& sums) {
  for (int i = 0; i < a.rows; ++i) {
    for (int j = 0; j < b.rows; ++j) {
      for (i64 byte = 0; byte < i64{depth} * size_of(a.dtype); byte += block_bytes) {
        sums[i][j] = tensor_core_step(sums[i][j], a.data + i * a.row_bytes + byte, a.dtype,
                                      b.data + j * b.row_bytes + byte, b.dtype);
      }
    }
  }
}

void multiply_add(const Panel& a, const Panel& b, int depth, Accumulators& sums) {
#ifdef __x86_64__
  if (has_avx2()) return multiply_add_avx2(a, b, depth, sums);
#endif
  multiply_add_portable(a, b, depth, sums);
}

}  // namespace samebits::cpu
