// The rules for the arguments of `gdn_decode`, `gdn_prefill` and `gdn_backward`.
#include <cmath>

#include "ops/gdn/problem.h"
#include "ops/recurrent/backward.h"
#include "ops/recurrent/check.h"

namespace samebits::ops::gdn {
namespace {

using enum Error::Kind;

void check_heads(const check::Named& view, const char* layout, const SequenceOptions& options) {
  recurrent::check_token_axes(view, layout, options);
  const i64 dim = (*view.shape)[-1];
  if (dim != 64 && dim != 128 && dim != 256) {
    fail(unsupported, view.name, " has shape ", *view.shape, "; its last axis must be 64, 128 or 256");
  }
  check::dense_rows(view);
}

void check_tokens(const Arguments& a, const check::Named& out) {
  const Device device = a.q.device;
  check::tensor({"q", a.q}, {DType::bf16, DType::f16}, device);
  check::tensor({"k", a.k}, {a.q.dtype}, device);
  check::tensor({"v", a.v}, {a.q.dtype}, device);
  check::tensor({"g", a.g}, check::floats, device);
  check::tensor({"beta", a.beta}, check::floats, device);
  check::tensor(out, {a.q.dtype}, device);

  check_heads({"q", a.q}, "T, H, K", a.options.sequences);
  check::shape({"k", a.k}, a.q.shape);
  check::dense_rows({"k", a.k});
  check_heads({"v", a.v}, "T, HV, V", a.options.sequences);
  Dims expected;
  for (int axis = 0; axis < a.q.rank() - 2; ++axis) expected.push_back(a.q.shape[axis]);
  expected.push_back(a.v.shape[-2]);
  Dims with_rows = expected;
  with_rows.push_back(a.v.shape[-1]);
  check::shape({"v", a.v}, with_rows);
  if (a.q.shape[-2] == 0 || a.v.shape[-2] == 0 || a.v.shape[-2] % a.q.shape[-2] != 0) {
    fail(value, "v has ", a.v.shape[-2], " heads and q has ", a.q.shape[-2],
         "; the first must be a multiple of the second, and neither 0");
  }
  check::shape({"g", a.g}, expected);
  check::shape({"beta", a.beta}, expected);
  check::shape(out, with_rows);
  check::dense_rows(out);
}

void check_state_rows(const Arguments& a, const recurrent::Sequences& sequences) {
  const auto& snapshots = a.options.sequences.snapshots;
  check::dense_rows({"state", a.state});
  if (snapshots) check::dense_rows({"snapshots", *snapshots});
  if (recurrent::states_aligned(sequences, 3, piece_bytes)) return;
  const bool of_snapshots = snapshots && recurrent::aligned(sequences.state, 3, piece_bytes);
  const MutableTensorView& view = of_snapshots ? *snapshots : a.state;
  fail(value, of_snapshots ? "snapshots" : "state", " is at ", view.data, " with strides ", view.strides,
       "; each of its rows must start on a multiple of 16 bytes");
}

void check_options(const GdnOptions& options, Form form) {
  if (options.a_log.has_value() != options.dt_bias.has_value()) {
    fail(value, options.a_log ? "a_log" : "dt_bias", " is given alone; a_log and dt_bias must come together");
  }
  if (options.scale && !std::isfinite(*options.scale)) fail(value, "scale is ", *options.scale, "; it must be finite");
  if (options.tuning.split < 0 || options.tuning.split > 3) {
    fail(value, "tuning.split is ", options.tuning.split, "; it must be from 0 to 3");
  }
  if (form == Form::prefill && (options.sequences.snapshots || options.sequences.snapshot_slots)) {
    fail(value, options.sequences.snapshots ? "snapshots" : "snapshot_slots",
         " is given; gdn_prefill has no state for each token, so use gdn_decode");
  }
}

}  // namespace

Problem describe(const Arguments& a, Form form) {
  const GdnOptions& options = a.options;
  const Device device = a.q.device;
  check_tokens(a, {form == Form::backward ? "grad" : "out", a.out});
  check_options(options, form);
  check::tensor({"state", a.state}, {DType::bf16, DType::f32}, device);
  const i64 heads = a.v.shape[-2];
  const i64 key_dim = a.q.shape[-1];
  const auto view = [&](const TensorView& tokens) { return recurrent::token_view(tokens, options.sequences); };
  const Operands operands = {
      .q = view(a.q),
      .k = view(a.k),
      .v = view(a.v),
      .out = view(a.out),
      .g = view(a.g),
      .beta = view(a.beta),
      .a_log = check::vector("a_log", options.a_log, heads, check::floats, device),
      .dt_bias = check::vector("dt_bias", options.dt_bias, heads, check::floats, device),
      .sequences = recurrent::describe({"q", a.q}, a.state, {heads, a.v.shape[-1], key_dim}, options.sequences),
      .ratio = static_cast<int>(heads / a.q.shape[-2]),
      .scale = options.scale.value_or(key_dim == 128  ? 0.088388346F
                                      : key_dim == 64 ? 0.125F
                                                      : 0.0625F),
      .l2norm = options.l2norm,
  };
  check_state_rows(a, operands.sequences);
  // A kernel numbers its blocks in an int, and has up to 16 for each of these.
  const i64 chunks = greater<i64>(operands.sequences.tiles(chunk_tokens), 1);
  if (heads >= (i64{1} << 27) / chunks) {
    fail(value, "v has shape ", a.v.shape, " in ", operands.sequences.count,
         " sequences; its heads times its chunks of 64 tokens must be under 2^27");
  }
  return {operands, form, options.tuning};
}

Backward describe(const Arguments& a, const GdnGradients& gradients) {
  const Operands operands = describe(a, Form::backward).operands;
  const auto like = [&](const char* name, const MutableTensorView& view, const TensorView& input, check::DTypes types) {
    check::tensor({name, view}, types, input.device);
    check::shape({name, view}, input.shape);
    return recurrent::token_view(view, a.options.sequences);
  };
  const auto rows_like = [&](const char* name, const MutableTensorView& view, const TensorView& input) {
    const View4 rows = like(name, view, input, {input.dtype});
    check::dense_rows({name, view});
    if (view.elements() > 0 && !recurrent::aligned(rows, 3, piece_bytes)) {
      fail(value, name, " is at ", view.data, " with strides ", view.strides,
           "; each of its rows must start on a multiple of 16 bytes");
    }
    return rows;
  };
  return {
      .operands = operands,
      .dq = rows_like("gradients.q", gradients.q, a.q),
      .dk = rows_like("gradients.k", gradients.k, a.k),
      .dv = rows_like("gradients.v", gradients.v, a.v),
      .dg = like("gradients.g", gradients.g, a.g, check::floats),
      .dbeta = like("gradients.beta", gradients.beta, a.beta, check::floats),
      .totals = {.tiles = ceil_div(operands.sequences.rows(), Backward::tile_rows),
                 .vectors = a.options.a_log ? 2 : 0,
                 .length = operands.heads(),
                 .strands = 64,
                 .to = {recurrent::destination("gradients.a_log", gradients.a_log, "a_log", a.options.a_log),
                        recurrent::destination("gradients.dt_bias", gradients.dt_bias, "dt_bias", a.options.dt_bias)}},
  };
}

}  // namespace samebits::ops::gdn
