// Where the CPU back end finds one value head of one span.
#pragma once

#include "cpu/formats.h"
#include "ops/gdn/spec.h"

namespace samebits::ops::gdn {

struct Head {
  const Operands& o;
  recurrent::Span span;
  int index;

  /// A token's entries in v, the output or a gate.
  [[nodiscard]] u8* row(const View4& view, int token) const { return row(view, token, index); }
  /// The same in q or k.
  [[nodiscard]] u8* key_row(const View4& view, int token) const { return row(view, token, index / o.ratio); }

  [[nodiscard]] Gates gates(int token) const {
    const float g = cpu::load(row(o.g, token), o.g.dtype, 0);
    const float beta = cpu::load(row(o.beta, token), o.beta.dtype, 0);
    return o.a_log ? gates_of(g, beta, cpu::load(o.a_log, index), cpu::load(o.dt_bias, index)) : Gates{g, beta};
  }

 private:
  [[nodiscard]] u8* row(const View4& view, int token, int head) const {
    return recurrent::at(view, span.batch, span.first + token, head, size_of(view.dtype));
  }
};

/// Takes the state through a span that is not padding, in chunks.
void prefill(const Head& head);

}  // namespace samebits::ops::gdn
