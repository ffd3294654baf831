// The CPU follows the order of spec.h literally. A thread scans a row or segment one piece at a time.
#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/formats.h"
#include "cpu/threads.h"
#include "ops/scan/common/combine.h"
#include "ops/scan/problem.h"
#include "samebits/text.h"

namespace samebits::ops::scan {
namespace {

/// The two loops that depend on the operator.
template <class T>
struct Loops {
  void (*accumulate)(T* values, int count);
  void (*prepend)(T carry, T* values, int count);

  template <ScanOp Op>
  static constexpr Loops of() {
    return {[](T* values, int count) {
              T total = identity_of<T>(Op);
              for (int i = 0; i < count; ++i) values[i] = total = combine<Op>(total, values[i]);
            },
            [](T carry, T* values, int count) {
              for (int i = 0; i < count; ++i) values[i] = combine<Op>(carry, values[i]);
            }};
  }
};

template <class T>
constexpr Loops<T> loops_by_op[] = {Loops<T>::template of<ScanOp::sum>(), Loops<T>::template of<ScanOp::prod>(),
                                    Loops<T>::template of<ScanOp::min>(), Loops<T>::template of<ScanOp::max>(),
                                    Loops<T>::template of<ScanOp::logsumexp>()};

/// Every integer is accumulated as an i64, and so wraps to the same low bits.
template <class T>
class Elements {
 public:
  /// Flipping the top bit makes unsigned numbers compare as signed ones do.
  explicit Elements(const Arithmetic& a)
      : bias_(a.out == DType::uint64 && (a.op == ScanOp::min || a.op == ScanOp::max) ? u64{1} << 63 : 0) {}

  T load(const void* data, DType type, i64 index) const {
    if constexpr (is_real<T>) {
      if (type == DType::f64) return static_cast<T>(read<double>(data, index));
      return cpu::load(data, type, index);
    } else {
      const int size = size_of(type);
      const u64 bits = size == 1   ? read<u8>(data, index)
                       : size == 2 ? read<u16>(data, index)
                       : size == 4 ? read<u32>(data, index)
                                   : read<u64>(data, index);
      const u64 sign = is_signed_integer(type) ? u64{1} << (8 * size - 1) : 0;
      return static_cast<T>(((bits ^ sign) - sign) ^ bias_);
    }
  }

  void store(void* data, DType type, i64 index, T value) const {
    if constexpr (is_real<T>) {
      sizeof(T) == 8 ? write(data, index, canonical(value)) : cpu::store(data, type, index, static_cast<float>(value));
    } else {
      const u64 bits = value ^ bias_;
      const int size = size_of(type);
      size == 1   ? write(data, index, static_cast<u8>(bits))
      : size == 2 ? write(data, index, static_cast<u16>(bits))
      : size == 4 ? write(data, index, static_cast<u32>(bits))
                  : write(data, index, bits);
    }
  }

 private:
  template <class Element>
  static Element read(const void* data, i64 index) {
    Element element;
    std::memcpy(&element, static_cast<const Element*>(data) + index, sizeof element);
    return element;
  }

  template <class Element>
  static void write(void* data, i64 index, Element element) {
    std::memcpy(static_cast<Element*>(data) + index, &element, sizeof element);
  }

  u64 bias_;
};

template <class T>
class Scanner {
 public:
  explicit Scanner(const Problem& problem)
      : problem_(problem),
        params_(problem.params),
        loops_(loops_by_op<T>[static_cast<int>(problem.arithmetic.op)]),
        elements_(problem.arithmetic),
        init_(params_.init_on_device != nullptr
                  ? elements_.load(params_.init_on_device, problem.arithmetic.out, 0)
                  : elements_.load(&params_.init, accumulator_of(problem.arithmetic.out), 0)),
        values_(lesser<i64>(params_.layout.length(), piece_length)),
        changes_(problem.keyed ? values_.size() : 0) {
    loops_.accumulate(&init_, 1);  // an empty sum is +0 even from −0, as every other zero sum is
  }

  /// Scans the positions [begin, end) of a row as if they were all of it.
  void scan(i64 row, i64 begin, i64 end) {
    Carry carries[outer_levels] = {};
    T previous = init_;
    for (i64 piece = 0; begin < end; ++piece, begin += piece_length) {
      if (piece > 0) cpu::allow_interrupt();
      const auto count = static_cast<int>(lesser<i64>(end - begin, piece_length));
      load(row, begin, count);
      scan_group(0, count, piece_length);
      carry_in(carries, piece, count);
      loops_.prepend(init_, values_.data(), count);
      store(row, begin, count, previous);
    }
  }

 private:
  /// The last value of the siblings so far, and whether a key has changed among them.
  struct Carry {
    T value;
    bool changed;
  };

  /// The first position in [begin, end) at which the key changes, or else `end`. No carry reaches past it.
  [[nodiscard]] int next_change(int begin, int end) const {
    if (!problem_.keyed) return end;
    return static_cast<int>(std::find(changes_.begin() + begin, changes_.begin() + end, 1) - changes_.begin());
  }

  /// Scans [begin, end), which is the start of a group of `size` elements.
  void scan_group(int begin, int end, int size) {
    T* values = values_.data();
    if (size == run_length) {
      for (int stop = 0; begin < end; begin = stop) {
        stop = next_change(begin + 1, end);
        loops_.accumulate(values + begin, stop - begin);
      }
      return;
    }
    const int child_size = size / inner_radix;
    for (int child = begin; child < end; child += child_size) {
      const int child_end = lesser(child + child_size, end);
      scan_group(child, child_end, child_size);
      if (child > begin) loops_.prepend(values[child - 1], values + child, next_change(child, child_end) - child);
    }
  }

  /// Applies the carries of the groups above a piece, and moves on those of the groups in which it ends a child.
  void carry_in(Carry (&carries)[outer_levels], i64 piece, int count) {
    int reach = next_change(0, count);
    bool ends_child = true;
    for (int level = 0; level < outer_levels; ++level) {
      const int digit = outer_digit(piece, level);
      if (digit > 0) loops_.prepend(carries[level].value, values_.data(), reach);
      if (digit > 0 && carries[level].changed) reach = 0;
      if (ends_child) carries[level] = {values_[count - 1], reach < count};
      ends_child = ends_child && digit == outer_radix - 1;
    }
  }

  void load(i64 row, i64 begin, int count) {
    const Layout& layout = params_.layout;
    const i64 first = layout.offset(in_x, row, begin);
    const i64 step = layout.along.stride[in_x];
    for (int i = 0; i < count; ++i) values_[i] = elements_.load(params_.x, problem_.arithmetic.x, first + i * step);
    if (!problem_.keyed) return;
    const i64 first_key = layout.offset(in_keys, row, begin);
    const auto key = [&](int i) { return params_.keys.index_at(first_key + i * layout.along.stride[in_keys]); };
    for (int i = 0; i < count; ++i) changes_[i] = begin + i > 0 && key(i) != key(i - 1) ? 1 : 0;
  }

  /// `previous` is the inclusive result of the position before.
  void store(i64 row, i64 begin, int count, T& previous) const {
    const i64 first = params_.layout.offset(in_out, row, begin);
    const i64 step = params_.layout.along.stride[in_out];
    for (int i = 0; i < count; ++i) {
      if (problem_.keyed && changes_[i] != 0) previous = init_;
      elements_.store(params_.out, problem_.arithmetic.out, first + i * step,
                      params_.exclusive ? previous : values_[i]);
      previous = values_[i];
    }
  }

  const Problem& problem_;
  const Params& params_;
  Loops<T> loops_;
  Elements<T> elements_;
  T init_;
  std::vector<T> values_;
  std::vector<u8> changes_;
};

template <class T>
void scan_all(const Problem& problem) {
  const Cuts& cuts = problem.params.cuts;
  const i64 length = problem.params.layout.length();
  const i64 per_row = cuts.count + 1;
  const i64 segments = problem.params.layout.rows * per_row;
  const i64 per_task = greater<i64>(i64{4} * piece_length / ceil_div(length, per_row), 1);
  cpu::parallel_for(ceil_div(segments, per_task), [&](i64 task) {
    Scanner<T> scanner(problem);
    for (i64 i = task * per_task; i < lesser((task + 1) * per_task, segments); ++i) {
      const i64 cut = i % per_row;
      scanner.scan(i / per_row, cut > 0 ? cuts[cut - 1] : 0, cut < cuts.count ? cuts[cut] : length);
    }
  });
}

void check_offsets(const Cuts& cuts) {
  for (i64 i = 0, least = 0; i < cuts.count; ++i) {
    const i64 offset = cuts.offsets.index_or(i, 0);
    if (offset < least || offset > cuts.length) {
      fail(Error::Kind::value, "offsets[", i, "] is ", offset, "; it must be from ", least, " to ", cuts.length);
    }
    least = offset;
  }
}

}  // namespace

void run_cpu(const Problem& problem) {
  check_offsets(problem.params.cuts);
  const DType out = problem.arithmetic.out;
  out == DType::f64 ? scan_all<double>(problem) : is_float(out) ? scan_all<float>(problem) : scan_all<i64>(problem);
}

}  // namespace samebits::ops::scan
