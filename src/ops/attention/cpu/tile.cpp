#include "ops/attention/cpu/tile.h"

#include <cstring>

#include "ops/attention/row.h"

namespace samebits::ops::attention {
namespace {

template <class Code>
Code code_at(const void* data, i64 index) {
  Code code = 0;
  std::memcpy(&code, static_cast<const u8*>(data) + index * i64{sizeof code}, sizeof code);
  return code;
}

/// The largest code without its sign. Codes have the order of the magnitudes, with infinity and NaN on top.
template <class Code>
u32 largest_code(const cpu::Panel& panel) {
  constexpr Code magnitude = static_cast<Code>(~0U) >> 1;
  Code largest = 0;
  for (i64 i = 0; i < panel.rows * panel.row_bytes / i64{sizeof(Code)}; ++i) {
    largest = greater<Code>(largest, code_at<Code>(panel.data, i) & magnitude);
  }
  return largest;
}

}  // namespace

RowReader::RowReader(const View4& view, DType to) : view_(view), to_(to) {
  if (view.dtype == to) return;
  for (u32 code = 0; u16& widened : widened_) widened = cpu::encode(to, cpu::widen(view.dtype, code++));
}

void RowReader::read(std::optional<i64> offset, u8* to, i64 to_stride) const {
  const auto copy = [=, count = view_.shape[3], stride = view_.stride[3]](auto convert) {
    for (i64 d = 0; d < count; ++d) {
      const auto code = offset ? convert(*offset + d * stride) : decltype(convert(0)){};
      std::memcpy(to + d * to_stride * i64{sizeof code}, &code, sizeof code);
    }
  };
  const void* data = view_.data;
  if (is_fp8(to_)) return copy([=](i64 index) { return code_at<u8>(data, index); });
  if (view_.dtype == to_) return copy([=](i64 index) { return code_at<u16>(data, index); });
  copy([=, this](i64 index) { return widened_[code_at<u8>(data, index)]; });
}

KeyTile::KeyTile(const Problem& problem, int kv_batch, int kv_head, int key_row)
    : keys(is_fp8(problem.q.dtype) ? problem.k.dtype : problem.q.dtype, key_tile, static_cast<int>(problem.k.shape[3])),
      values(is_fp8(problem.q.dtype) ? problem.v.dtype : weight_type(problem.q.dtype, problem.v.dtype),
             static_cast<int>(problem.v.shape[3]), key_tile),
      problem_(problem),
      kv_batch_(kv_batch),
      kv_head_(kv_head),
      key_row_(key_row),
      key_reader_(problem.k, keys.type()),
      value_reader_(problem.v, values.type()) {}

std::optional<i64> KeyTile::find(const View4& view, int position) const {
  const auto [page, row] = problem_.pages.find(kv_batch_, position + key_row_);
  return page < 0 ? std::nullopt : std::optional(offset_of(view, page, row, kv_head_));
}

void KeyTile::read_keys(Range positions) {
  for (int position = positions.begin; position < positions.end; ++position) {
    key_reader_.read(find(problem_.k, position), keys.row(position % key_tile));
  }
}

void KeyTile::read_values(Range positions) {
  if (positions.size() < key_tile) std::memset(values.row(0), 0, problem_.v.shape[3] * values.row_bytes());
  for (int position = positions.begin; position < positions.end; ++position) {
    u8* column = values.row(0) + i64{position % key_tile} * size_of(values.type());
    value_reader_.read(find(problem_.v, position), column, key_tile);
  }
}

bool KeyTile::values_are_finite() const {
  const u32 largest = is_fp8(values.type()) ? largest_code<u8>(values.panel()) : largest_code<u16>(values.panel());
  return largest <= cpu::encoding_of(values.type()).largest;
}

}  // namespace samebits::ops::attention
