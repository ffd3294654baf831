// The built-in operators, in the form of stage.cuh's `Monoid`.
#pragma once

#include "device/ptx/convert.cuh"
#include "ops/scan/common/combine.h"
#include "ops/scan/common/config.h"

namespace samebits::ops::scan {

/// A value of the C++ type that holds an element. The 16-bit floats are held as their bits.
template <DType Type>
constexpr auto element_of() {
  if constexpr (Type == DType::f32) return float{};
  if constexpr (Type == DType::f64) return double{};
  if constexpr (Type == DType::int8) return static_cast<signed char>(0);
  if constexpr (Type == DType::int16) return short{};
  if constexpr (Type == DType::i32) return int{};
  if constexpr (Type == DType::i64) return i64{};
  if constexpr (Type == DType::uint8 || Type == DType::boolean) return u8{};
  if constexpr (Type == DType::uint16 || is_16_bit(Type)) return u16{};
  if constexpr (Type == DType::uint32) return u32{};
  if constexpr (Type == DType::uint64) return u64{};
}

template <Arithmetic A>
struct Plain {
  using In = decltype(element_of<A.x>());
  using Out = decltype(element_of<A.out>());
  using Value = decltype(element_of<accumulator_of(A.out)>());
  static constexpr bool keyed = false;
  static constexpr bool exact = !is_real<Value> || A.op == ScanOp::min || A.op == ScanOp::max;
  static constexpr bool takes_garbage = true;
  static constexpr int batch = A.op == ScanOp::logsumexp ? 1 : sizeof(In) == 8 ? 3 : 11;

  [[nodiscard]] SB_INLINE static Value identity() { return identity_of<Value>(A.op); }
  SB_INLINE Value operator()(Value a, Value b) const { return combine<A.op>(a, b); }
  [[nodiscard]] SB_INLINE static Value read(In in) { return widened<A.x>(in); }

  [[nodiscard]] SB_INLINE static Out write(Value init, Value value) {
    const Value result = combine<A.op>(init, value);
    if constexpr (is_16_bit(A.out)) {
      return static_cast<Out>(ptx::pack_pair<A.out>(result, 0));
    } else if constexpr (A.out == DType::f64 || (A.out == DType::f32 && A.op > ScanOp::prod)) {
      return canonical(result);  // an FP32 addition or multiplication gives that NaN itself
    } else {
      return static_cast<Out>(result);
    }
  }

  [[nodiscard]] SB_INLINE static Value init(const Params& params) {
    if (params.init_on_device != nullptr) return widened<A.out>(*static_cast<const Out*>(params.init_on_device));
    Value value;
    memcpy(&value, &params.init, sizeof value);
    return value;
  }

 private:
  template <DType Type, class Element>
  [[nodiscard]] SB_INLINE static Value widened(Element element) {
    if constexpr (is_16_bit(Type)) {
      return ptx::widen<Type>(element);
    } else {
      return static_cast<Value>(element);  // NOLINT(bugprone-signed-char-misuse): it is a number
    }
  }
};

/// A value that holds a change of key ignores what comes before it.
template <Arithmetic A>
struct Keyed : Plain<A> {
  using Base = Plain<A>;
  struct Value {
    typename Base::Value since_change;
    bool changed;
  };
  static constexpr bool keyed = true;
  static constexpr int batch = lesser(Base::batch, 3);

  [[nodiscard]] SB_INLINE static Value identity() { return {Base::identity(), false}; }
  [[nodiscard]] SB_INLINE static Value restart() { return {Base::identity(), true}; }
  SB_INLINE Value operator()(Value a, Value b) const {
    return b.changed ? b : Value{combine<A.op>(a.since_change, b.since_change), a.changed};
  }
  [[nodiscard]] SB_INLINE static Value read(typename Base::In in) { return {Base::read(in), false}; }
  [[nodiscard]] SB_INLINE static auto write(Value init, Value value) {
    return Base::write(init.since_change, value.since_change);
  }
  [[nodiscard]] SB_INLINE static Value init(const Params& params) { return {Base::init(params), false}; }
};

}  // namespace samebits::ops::scan
