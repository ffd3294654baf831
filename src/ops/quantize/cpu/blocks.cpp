// The block-scaled formats on the CPU, over the same cells as on the GPU.
#include "cpu/formats.h"
#include "cpu/threads.h"
#include "ops/quantize/common/block_scale.h"
#include "ops/quantize/cpu/types.h"
#include "ops/quantize/problem.h"

namespace samebits::ops::quantize {
namespace {

void for_each_cell(const Cells& cells, const auto& visit) {
  constexpr i64 task_values = 1 << 15;
  const i64 per_task = ceil_div(task_values, greater<i64>(cells.length * cells.rows, 1));
  cpu::parallel_for(ceil_div(cells.count, per_task), [&](i64 task) {
    for (i64 i = task * per_task; i < lesser((task + 1) * per_task, cells.count); ++i) visit(cells[i]);
  });
}

void store_scale(const BlocksParams& params, Format format, i64 index, float scale) {
  if (scale_type(format) == DType::e8m0) {
    static_cast<u8*>(params.scale)[index] = e8m0_code(scale);
  } else {
    cpu::store(params.scale, scale_type(format), index, scale);
  }
}

float global_scale_of(const BlocksParams& params) {
  return params.global_scale != nullptr ? *params.global_scale : 1.0F;
}

template <DType Values, DType Element>
[[gnu::flatten]] void quantize_block(const BlocksParams& params, Format format, const Cell& block) {
  const Offsets along = params.cells.along;
  const Offsets down = params.cells.down;
  const auto value = [&](int row, i64 i) {
    return cpu::load(params.values, Values, block.first.values + row * down.values + i * along.values);
  };
  u32 amax = 0;
  for (int row = 0; row < block.rows; ++row) {
    for (i64 i = 0; i < block.length; ++i) amax = greater(amax, amax_term(format, bits_of(value(row, i))));
  }
  const float scale = block_scale(format, Element, amax, global_scale_of(params));
  store_scale(params, format, block.first.scale, scale);

  const float reciprocal = reciprocal_of(format, scale, global_scale_of(params));
  constexpr bool pairs = Element == DType::e2m1x2;
  for (int row = 0; row < block.rows; ++row) {
    const auto code = [&](i64 i) { return cpu::encode(Element, value(row, i) * reciprocal); };
    for (i64 i = 0; i < (pairs ? block.length / 2 : block.length); ++i) {
      const u32 byte = pairs ? code(2 * i) | code(2 * i + 1) << 4 : code(i);
      static_cast<u8*>(params.data)[block.first.data + row * down.data + i * along.data] = static_cast<u8>(byte);
    }
  }
}

template <DType Values, DType Element>
[[gnu::flatten]] void dequantize_cell(const BlocksParams& params, Format format, bool across, const Cell& cell) {
  const Offsets along = params.cells.along;
  const Offsets down = params.cells.down;
  constexpr bool pairs = Element == DType::e2m1x2;
  float scale = 0;
  for (i64 i = 0; i < cell.length; ++i) {
    if (i == 0 || across) scale = cpu::load(params.scale, scale_type(format), cell.first.scale + i * along.scale);
    for (int row = 0; row < cell.rows; ++row) {
      const u32 byte =
          static_cast<const u8*>(params.data)[cell.first.data + row * down.data + (pairs ? i / 2 : i) * along.data];
      const float element = cpu::widen(Element, pairs ? byte >> (i % 2 * 4) & 0xF : byte);
      cpu::store(params.values, Values, cell.first.values + row * down.values + i * along.values,
                 dequantized(format, element, scale, global_scale_of(params)));
    }
  }
}

void with_types(const BlockProblem& problem, const auto& visit) {
  with_values_type(problem.values.dtype, [&](auto values) {
    with_type<DType::e4m3, DType::e5m2, DType::e2m1x2>(problem.element(),
                                                       [&](auto element) { visit(values, element); });
  });
}

}  // namespace

void quantize_cpu(const BlockProblem& problem) {
  const BlocksParams params = problem.params(plan_blocks(problem));
  with_types(problem, [&]<class Values, class Element>(Values, Element) {
    for_each_cell(params.cells, [&](const Cell& block) {
      quantize_block<Values::value, Element::value>(params, problem.format, block);
    });
  });
}

void dequantize_cpu(const BlockProblem& problem) {
  const Runs runs = plan_runs(problem);
  const BlocksParams params = problem.params(runs.cells);
  with_types(problem, [&]<class Values, class Element>(Values, Element) {
    for_each_cell(params.cells, [&](const Cell& cell) {
      dequantize_cell<Values::value, Element::value>(params, problem.format, runs.across, cell);
    });
  });
}

}  // namespace samebits::ops::quantize
