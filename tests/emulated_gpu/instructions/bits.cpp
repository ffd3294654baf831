// Logic, bit fields and permutations.
#include "instructions/lanewise.h"

namespace samebits::emulated {
namespace {

template <class T>
constexpr u32 width = 8 * sizeof(T);

template <class T>
T low_ones(u32 count) {
  return count >= width<T> ? ~T{0} : (T{1} << count) - 1;
}

template <class T>
T extract(T a, u32 position, u32 length, bool is_signed) {
  if (length == 0) return 0;
  const u32 present = position < width<T> ? lesser(length, width<T> - position) : 0;
  const T field = a >> position % width<T> & low_ones<T>(present);
  const bool negative = is_signed && (a >> lesser(position + length - 1, width<T> - 1) & 1) != 0;
  return negative ? field | ~low_ones<T>(present) : field;
}

template <class T>
T insert(T field, T into, u32 position, u32 length) {
  if (position >= width<T>) return into;
  const T place = low_ones<T>(length) << position;
  return (field << position & place) | (into & ~place);
}

template <class T>
T reversed(T a) {
  T result = 0;
  for (u32 i = 0; i < width<T>; ++i) result |= (a >> i & 1) << (width<T> - 1 - i);
  return result;
}

template <class T>
u32 highest_bit(Modes modes, T a) {
  if (modes.type.is_signed() && a >> (width<T> - 1) != 0) a = ~a;
  if (a == 0) return ~0U;
  return modes.variant != 0 ? std::countl_zero(a) : width<T> - 1 - std::countl_zero(a);
}

u32 permute(u32 a, u32 b, u32 selectors) {
  u32 result = 0;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const u32 selector = selectors >> 4 * i;
    const u32 byte = ((selector & 4) != 0 ? b : a) >> 8 * (selector & 3) & 0xFF;
    result |= ((selector & 8) != 0 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  return result;
}

u32 look_up(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    result |= -(table >> i & 1) & ((i & 4) != 0 ? a : ~a) & ((i & 2) != 0 ? b : ~b) & ((i & 1) != 0 ? c : ~c);
  }
  return result;
}

Handler funnel_shift(Decoder& d) {
  d.modes.saturate = d.take_one_of({"wrap", "clamp"}) == 1;
  d.modes.variant = d.take_one_of({"r", "l"});
  return each(d, [](Modes modes, u32 low, u32 high, u32 n) -> u32 {
    const u32 shift = modes.saturate ? lesser(n, 32U) : n % 32;
    return (u64{high} << 32 | low) >> (modes.variant != 0 ? 32 - shift : shift);
  });
}

template <class T>
Handler bitwise(Decoder& d) {
  if (d.name == "and") return each(d, [](Modes, T a, T b) { return a & b; });
  if (d.name == "or") return each(d, [](Modes, T a, T b) { return a | b; });
  if (d.name == "xor") return each(d, [](Modes, T a, T b) { return a ^ b; });
  if (d.name == "not") return each(d, [](Modes, T a) { return ~a; });
  if (d.name == "popc") return each(d, [](Modes, T a) { return std::popcount(a); });
  if (d.name == "clz") return each(d, [](Modes, T a) { return std::countl_zero(a); });
  if (d.name == "brev") return each(d, [](Modes, T a) { return reversed(a); });
  if (d.name == "bfi") return each(d, [](Modes, T a, T b, u8 at, u8 n) { return insert(a, b, at, n); });
  if (d.name == "bfe") return each(d, [](Modes m, T a, u8 at, u8 n) { return extract(a, at, n, m.type.is_signed()); });
  if (d.name != "bfind") return nullptr;
  d.modes.variant = d.take("shiftamt");
  return each(d, [](Modes modes, T a) { return highest_bit(modes, a); });
}

}  // namespace

Handler decode_bits(Decoder& d) {
  if (d.name == "prmt") return each(d, [](Modes, u32 a, u32 b, u32 c) { return permute(a, b, c); });
  if (d.name == "lop3") return each(d, [](Modes, u32 a, u32 b, u32 c, u32 table) { return look_up(a, b, c, table); });
  if (d.name == "shf") return funnel_shift(d);
  return d.modes.type.bits == 64 ? bitwise<u64>(d) : bitwise<u32>(d);
}

}  // namespace samebits::emulated
