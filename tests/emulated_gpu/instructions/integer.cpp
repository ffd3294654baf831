// Integer arithmetic. It wraps, since these files are compiled with -fwrapv.
#include "instructions/lanewise.h"

namespace samebits::emulated {
namespace {

template <class T>
using Doubled =
    std::conditional_t<std::is_signed_v<T>,
                       std::conditional_t<sizeof(T) == 2, int, std::conditional_t<sizeof(T) == 4, i64, __int128_t>>,
                       std::conditional_t<sizeof(T) == 2, u32, std::conditional_t<sizeof(T) == 4, u64, __uint128_t>>>;

template <class T>
T high_product(T a, T b) {
  return static_cast<T>(Doubled<T>{a} * b >> 8 * sizeof(T));
}

/// A division by 0 gives all ones, and doesn't trap.
template <class T>
T quotient(T a, T b) {
  if (b == 0) return static_cast<T>(-1);
  if constexpr (sizeof(T) < 8) return static_cast<T>(static_cast<i64>(static_cast<double>(a) / b));
  return std::is_signed_v<T> && b == static_cast<T>(-1) ? -a : a / b;
}

template <class T>
Handler product(Decoder& d) {
  using Wide = Doubled<T>;
  const bool adds = d.name == "mad";
  if (d.take("lo")) {
    if (adds) return each(d, [](Modes, T a, T b, T c) -> T { return a * b + c; });
    return each(d, [](Modes, T a, T b) -> T { return a * b; });
  }
  if (d.take("hi")) {
    if (adds) return each(d, [](Modes, T a, T b, T c) -> T { return high_product(a, b) + c; });
    return each(d, [](Modes, T a, T b) { return high_product(a, b); });
  }
  if constexpr (sizeof(T) < 8) {
    if (!d.take("wide")) return nullptr;
    if (adds) return each(d, [](Modes, T a, T b, Wide c) { return Wide{a} * b + c; });
    return each(d, [](Modes, T a, T b) { return Wide{a} * b; });
  }
  return nullptr;
}

template <class T>
Handler arithmetic(Decoder& d) {
  constexpr u32 bits = 8 * sizeof(T);
  if (d.name == "mul" || d.name == "mad") return product<T>(d);
  if (d.name == "div") return each(d, [](Modes, T a, T b) { return quotient(a, b); });
  if (d.name == "rem") return each(d, [](Modes, T a, T b) -> T { return b == 0 ? -1 : a - quotient(a, b) * b; });
  if (d.name == "min") return each(d, [](Modes, T a, T b) { return lesser(a, b); });
  if (d.name == "max") return each(d, [](Modes, T a, T b) { return greater(a, b); });
  if constexpr (std::is_signed_v<T>) {
    if (d.name == "abs") return each(d, [](Modes, T a) -> T { return a < 0 ? -a : a; });
    if (d.name == "shr") return each(d, [](Modes, T a, u32 n) -> T { return a >> lesser(n, bits - 1); });
    return arithmetic<std::make_unsigned_t<T>>(d);
  } else {
    if (d.name == "add") return each(d, [](Modes, T a, T b) -> T { return a + b; });
    if (d.name == "sub") return each(d, [](Modes, T a, T b) -> T { return a - b; });
    if (d.name == "neg") return each(d, [](Modes, T a) -> T { return -a; });
    if (d.name == "shr") return each(d, [](Modes, T a, u32 n) -> T { return (a >> n % bits) & -T{n < bits}; });
    if (d.name == "shl") return each(d, [](Modes, T a, u32 n) -> T { return (a << n % bits) & -T{n < bits}; });
    return nullptr;
  }
}

template <class T>
u32 extreme_pair(bool largest, u32 a, u32 b) {
  const auto half = [&](T x, T y) -> u32 { return static_cast<u16>(largest ? greater(x, y) : lesser(x, y)); };
  return half(a, b) | half(a >> 16, b >> 16) << 16;
}

/// On both halves of a word.
Handler pairs(Decoder& d) {
  if (d.name != "min" && d.name != "max") return nullptr;
  d.modes.variant = d.name == "max";
  if (d.modes.type.is_signed())
    return each(d, [](Modes m, u32 a, u32 b) { return extreme_pair<short>(m.variant, a, b); });
  return each(d, [](Modes m, u32 a, u32 b) { return extreme_pair<u16>(m.variant, a, b); });
}

}  // namespace

Handler decode_integer(Decoder& d) {
  if (d.modes.type.is_integer() && d.modes.type.pair) return pairs(d);
  return with_integer(d.modes.type, [&]<class T>(T) { return arithmetic<T>(d); });
}

}  // namespace samebits::emulated
