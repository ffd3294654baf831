// cvt. The frequent forms have handlers of their own, and all others go through a type that holds every value.
#include "instructions/lanewise.h"
#include "instructions/rounding.h"

namespace samebits::emulated {
namespace {

using Exact = long double;
static_assert(std::numeric_limits<Exact>::digits >= 64);

/// The low bits of `word` as an integer of that type.
template <class Word>
Word extend(Word word, Type type) {
  const int spare = greater<int>(8 * sizeof word - type.bits, 0);
  const Word sign = type.is_signed() ? Word{1} << (8 * sizeof word - 1 - spare) : 0;
  return ((word << spare >> spare) ^ sign) - sign;
}

Exact value_of(u64 word, Type type) {
  if (type.is_integer())
    return type.is_signed() ? Exact(static_cast<i64>(extend(word, type))) : Exact(extend(word, type));
  if (type.bits == 64) return std::bit_cast<double>(word);
  return cpu::widen(type.format, static_cast<u32>(extend(word, type)));
}

Exact to_whole(Exact x, Rounding rounding) {
  switch (rounding) {
    case Rounding::zero: return std::trunc(x);
    case Rounding::down: return std::floor(x);
    case Rounding::up: return std::ceil(x);
    default: return std::nearbyint(x);
  }
}

u64 to_integer(Exact x, Type type) {
  if (std::isnan(x)) return type.bits == 64 ? u64{1} << 63 : 0;
  const auto half = static_cast<Exact>(u64{1} << (type.bits - 1));
  return type.is_signed() ? static_cast<i64>(clamped(x, -half, half - 1))
                          : static_cast<u64>(clamped<Exact>(x, 0, 2 * half - 1));
}

u64 nearest_code(Exact x, Type type) {
  if (type.bits == 64) return std::bit_cast<u64>(static_cast<double>(x));
  const auto nearest = static_cast<float>(x);
  return cpu::encode(type.format, type.bits == 32 ? nearest : to_odd(nearest, static_cast<double>(x - nearest)));
}

u64 to_floating(Exact x, Modes modes) {
  if (modes.saturate) x = saturated(x);
  if (modes.relu && x <= 0) x = 0;
  const u64 code = nearest_code(x, modes.type);
  if (modes.rounding == Rounding::nearest) return code;
  const Exact excess = std::abs(value_of(code, modes.type)) - std::abs(x);
  const bool outward = modes.rounding == (x < 0 ? Rounding::down : Rounding::up);
  return outward ? code + u64{excess < 0} : code - u64{excess > 0};
}

/// `variant` says that it rounds to a whole number.
u64 convert(Modes modes, u64 word) {
  Exact x = value_of(word, modes.source);
  if (modes.flush && modes.source.bits == 32 && std::abs(x) < 0x1p-126F) x = std::copysign(Exact{0}, x);
  if (modes.variant != 0) x = to_whole(x, modes.rounding);
  return modes.type.is_integer() ? to_integer(x, modes.type) : to_floating(x, modes);
}

Handler between_integers(Decoder& d) {
  if (!d.modes.wide) return each(d, [](Modes m, u32 a) { return extend(extend(a, m.source), m.type); });
  return each(d, [](Modes m, u64 a) { return extend(extend(a, m.source), m.type); });
}

template <DType Format>
Handler from_single(Decoder& d) {
  if (!d.modes.type.pair) return each(d, [](Modes, float a) { return encode_half<Format>(a); });
  return each(d, [](Modes, float a, float b) { return encode_half<Format>(a) << 16 | encode_half<Format>(b); });
}

Handler frequent(Decoder& d) {
  const Modes& m = d.modes;
  if (m.rounding != Rounding::nearest || m.variant != 0 || m.flush || m.saturate || m.relu) return nullptr;
  if (m.type.is_integer() && m.source.is_integer()) return between_integers(d);
  if (!m.type.is_floating()) return nullptr;
  if (m.type.bits == 32 && m.source.bits == 32 && m.source.is_signed()) {
    return each(d, [](Modes, int a) { return static_cast<float>(a); });
  }
  if (!m.source.is_floating()) return nullptr;
  if (m.type.bits == 16 && m.source.bits == 32) {
    return m.type.format == DType::f16 ? from_single<DType::f16>(d) : from_single<DType::bf16>(d);
  }
  if (m.type.bits != 32 || m.source.bits != 16) return nullptr;
  if (m.source.format == DType::bf16) return each(d, [](Modes, u32 a) { return widen_half<DType::bf16>(a); });
  return each(d, [](Modes, u32 a) { return canonical(widen_half<DType::f16>(a)); });
}

u32 convert_pair(Modes modes, u32 high, u32 low) {
  return convert(modes, high) << modes.type.bits | convert(modes, low);
}

}  // namespace

Handler decode_conversion(Decoder& d) {
  if (d.name != "cvt") return nullptr;
  Modes& modes = d.modes;
  const int to_whole = d.take_one_of({"rni", "rzi", "rmi", "rpi"});
  modes.variant = to_whole >= 0;
  if (!d.take_rounding()) modes.rounding = static_cast<Rounding>(greater(to_whole, 0));
  modes.flush = modes.source.bits == 32 && d.take("ftz");
  modes.saturate = d.take("sat");
  modes.relu = d.take("relu");
  if (modes.type.is_floating() && modes.type.bits == 8 && !d.take("satfinite")) return nullptr;

  if (const Handler handler = frequent(d)) return handler;
  if (modes.source.pair) return each(d, [](Modes m, u32 a) { return convert_pair(m, a >> m.source.bits, a); });
  if (modes.type.pair) return each(d, [](Modes m, u32 a, u32 b) { return convert_pair(m, a, b); });
  if (modes.wide) return each(d, [](Modes m, u64 a) { return convert(m, a); });
  return each(d, [](Modes m, u64 a) { return static_cast<u32>(convert(m, a)); });
}

}  // namespace samebits::emulated
