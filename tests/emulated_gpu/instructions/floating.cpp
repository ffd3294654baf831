// Floating-point arithmetic.
#include <cfenv>
#include <functional>

#include "cpu/approximate.h"
#include "instructions/lanewise.h"
#include "instructions/rounding.h"

namespace samebits::emulated {
namespace {

/// NaN is passed over unless `keeps_nan`, and −0 is less than +0.
template <class T>
T extreme(T a, T b, bool largest, bool keeps_nan) {
  const bool a_is_less = a < b || (a == b && std::signbit(a));
  const T ordered = a_is_less == largest ? b : a;
  return std::isnan(a) ? (keeps_nan ? a : b) : std::isnan(b) ? (keeps_nan ? b : a) : ordered;
}

/// Runs a handler in the instruction's direction of rounding.
template <Handler Inner>
void directed(Warp& warp, const Instruction& instruction, Mask lanes) {
  constexpr int directions[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  std::fesetround(directions[static_cast<int>(instruction.modes.rounding)]);
  const volatile Handler opaque = Inner;  // so that no arithmetic moves past the changes of direction
  opaque(warp, instruction, lanes);
  std::fesetround(FE_TONEAREST);
}

template <class Function, class... T>
struct Plain {
  auto operator()(Modes modes, T... x) const { return canonical(Function()(modes, x...)); }
};

template <class Function, class... T>
struct Modified {
  auto operator()(Modes modes, T... x) const {
    auto result = Function()(modes, (modes.flush ? flushed(x) : x)...);
    if (modes.flush) result = flushed(result);
    return modes.saturate ? saturated(result) : canonical(result);
  }
};

/// Like `each`, with the modifiers that all arithmetic has. `T` are the types of the sources.
template <class... T, class Function>
Handler rounded(Decoder& d, Function /*function*/) {
  d.take_rounding();
  d.modes.flush = d.take("ftz");
  d.modes.saturate = d.take("sat");
  using General = Modified<Function, T...>;
  if (d.operand_count != 1 + sizeof...(T)) return nullptr;
  if (d.modes.rounding != Rounding::nearest) return directed<Lanewise<decltype(&General::operator())>::run>;
  return d.modes.flush || d.modes.saturate ? each(d, General()) : each(d, Plain<Function, T...>());
}

template <class T>
Handler exact(Decoder& d) {
  if (d.name == "add") return rounded<T, T>(d, [](Modes, T a, T b) { return a + b; });
  if (d.name == "sub") return rounded<T, T>(d, [](Modes, T a, T b) { return a - b; });
  if (d.name == "mul") return rounded<T, T>(d, [](Modes, T a, T b) { return a * b; });
  if (d.name == "div") return rounded<T, T>(d, [](Modes, T a, T b) { return a / b; });
  if (d.name == "fma") return rounded<T, T, T>(d, [](Modes, T a, T b, T c) { return std::fma(a, b, c); });
  if (d.name == "rcp") return rounded<T>(d, [](Modes, T a) { return 1 / a; });
  if (d.name == "sqrt") return rounded<T>(d, [](Modes, T a) { return std::sqrt(a); });
  if (d.name == "neg") return rounded<T>(d, [](Modes, T a) { return -a; });
  if (d.name == "abs") return rounded<T>(d, [](Modes, T a) { return std::abs(a); });
  if (d.name == "copysign") return each(d, [](Modes, T a, T b) { return std::copysign(b, a); });
  d.modes.variant = d.take("NaN");
  if (d.name == "min") return rounded<T, T>(d, [](Modes m, T a, T b) { return extreme(a, b, false, m.variant); });
  if (d.name == "max") return rounded<T, T>(d, [](Modes m, T a, T b) { return extreme(a, b, true, m.variant); });
  return nullptr;
}

/// Computes both halves of a 64-bit register.
template <class Function, class... Words>
struct Singles {
  u64 operator()(Modes /*modes*/, Words... words) const {
    const auto half = [&](int shift) -> u64 {
      return std::bit_cast<u32>(canonical(Function()(std::bit_cast<float>(static_cast<u32>(words >> shift))...)));
    };
    return half(0) | half(32) << 32;
  }
};

Handler single_pairs(Decoder& d) {
  const auto fused = [](float a, float b, float c) { return std::fma(a, b, c); };
  d.take("rn");
  if (d.name == "add") return each(d, Singles<std::plus<>, u64, u64>());
  if (d.name == "mul") return each(d, Singles<std::multiplies<>, u64, u64>());
  return d.name == "fma" ? each(d, Singles<decltype(fused), u64, u64, u64>()) : nullptr;
}

bool is_subnormal(float x) { return std::abs(x) < 0x1p-126F; }

/// The unit flushes subnormals. Without .ftz, ptxas scales around it, as is done here.
Handler approximate(Decoder& d) {
  namespace unit = cpu::approximate;
  if (d.name == "tanh") return each(d, [](Modes, float x) { return unit::tanh(x); });
  const bool flush = d.modes.flush = d.take("ftz");
  if (d.name == "rcp" && flush) return each(d, [](Modes, float x) { return unit::reciprocal(x); });
  // These two have no model, so their last bits are not a GPU's.
  if (d.name == "sin") return each(d, [](Modes, float x) { return canonical(std::sin(flushed(x))); });
  if (d.name == "cos") return each(d, [](Modes, float x) { return canonical(std::cos(x)); });
  if (d.name == "ex2") {
    return each(d, [](Modes modes, float x) {
      return !modes.flush && x < -126 ? unit::exp2(x / 2) * unit::exp2(x / 2) : unit::exp2(x);
    });
  }
  if (d.name == "lg2") {
    return each(d, [](Modes modes, float x) {
      return !modes.flush && is_subnormal(x) ? canonical(unit::log2(x * 0x1p24F) - 24) : unit::log2(x);
    });
  }
  if (d.name != "rsqrt") return nullptr;
  return each(d, [](Modes modes, float x) {
    return !modes.flush && is_subnormal(x) ? canonical(unit::rsqrt(x * 0x1p24F) * 0x1p12F) : unit::rsqrt(x);
  });
}

/// a · b + c of 16-bit values, rounded to odd.
float fused_to_odd(float a, float b, float c) {
  const double product = double{a} * b;
  const double sum = product + c;
  const double part = sum - product;
  const double error = (product - (sum - part)) + (c - part);  // Knuth's TwoSum
  const auto nearest = static_cast<float>(sum);
  return to_odd(nearest, (sum - nearest) + error);
}

/// Computes both halves of a word. The upper one of a 16-bit register is never looked at.
template <DType Format, class Function, class... Words>
struct Halves {
  u32 operator()(Modes modes, Words... words) const {
    const auto half = [&](int shift) {
      const float result = Function()(modes, widen_half<Format>(words >> shift)...);
      return encode_half<Format>(modes.relu && result <= 0 ? 0 : result);
    };
    return half(0) | half(16) << 16;
  }
};

template <DType Format, class... Words, class Function>
Handler halves(Decoder& d, Function /*function*/) {
  return each(d, Halves<Format, Function, Words...>());
}

template <DType Format>
Handler half_precision(Decoder& d) {
  using F = float;
  d.take("rn");
  d.modes.relu = d.take("relu");
  d.modes.variant = d.take("NaN");
  if (d.name == "fma")
    return halves<Format, u32, u32, u32>(d, [](Modes, F a, F b, F c) { return fused_to_odd(a, b, c); });
  if (d.name == "add") return halves<Format, u32, u32>(d, [](Modes, F a, F b) { return fused_to_odd(a, 1, b); });
  if (d.name == "sub") return halves<Format, u32, u32>(d, [](Modes, F a, F b) { return fused_to_odd(a, 1, -b); });
  if (d.name == "mul") return halves<Format, u32, u32>(d, [](Modes, F a, F b) { return fused_to_odd(a, b, -0.0F); });
  if (d.name == "min")
    return halves<Format, u32, u32>(d, [](Modes m, F a, F b) { return extreme(a, b, false, m.variant); });
  if (d.name == "max")
    return halves<Format, u32, u32>(d, [](Modes m, F a, F b) { return extreme(a, b, true, m.variant); });
  if (d.name == "neg") return halves<Format, u32>(d, [](Modes, F a) { return -a; });
  if (d.name == "abs") return halves<Format, u32>(d, [](Modes, F a) { return std::abs(a); });
  return nullptr;
}

}  // namespace

Handler decode_floating(Decoder& d) {
  const Type type = d.modes.type;
  if (!type.is_floating()) return nullptr;
  if (type.bits == 64) return exact<double>(d);
  if (type.bits == 32 && type.pair) return single_pairs(d);
  if (type.bits == 32) return d.take("approx") ? approximate(d) : exact<float>(d);
  return type.format == DType::f16 ? half_precision<DType::f16>(d) : half_precision<DType::bf16>(d);
}

}  // namespace samebits::emulated
