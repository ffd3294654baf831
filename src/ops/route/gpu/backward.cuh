// The kernel of `route_backward`. A warp takes a token, and lane r holds its r-th chosen expert.
#pragma once

#include "ops/route/gpu/route.cuh"

namespace samebits::ops::route {

template <BackwardConfig C>
SB_INLINE void differentiate_token(const BackwardProblem& backward, i64 token) {
  const Problem& p = backward.forward;
  const Vector logits = {static_cast<const u8*>(p.logits.data) + p.logits.offset(token, 0) * size_of(C.logits),
                         p.logits.column_stride, C.logits};
  const bool is_chosen = core::lane_index() < p.k;
  const int id = is_chosen ? backward.id(token, core::lane_index()) : 0;
  const float grad = is_chosen ? backward.grad(token, core::lane_index()) : 0;
  const float own_logit = core::read_float(logits, id);
  const float largest = __shfl_sync(core::all_lanes, own_logit, 0);
  const auto term_of = [&](float logit) { return p.sigmoid ? sigmoid(logit) : softmax_term(logit, largest); };
  const float term = is_chosen ? term_of(own_logit) : 0;

  float sum = backward.sums_all() ? 0 : term;
  for (int i = 0; backward.sums_all() && expert_at(i) < p.experts; ++i) {
    sum += term_of(core::read_float(logits, expert_at(i)));
  }
  sum = sum_over_strands(sum);
  const float mean = mean_gradient(backward, sum_over_strands(term * grad + 0.0F), sum);
  const float own = logit_gradient(p, own_logit, term, sum, grad, mean);

#pragma unroll 1
  for (int i = 0; i * strands < p.experts; ++i) {
    const bool exists = expert_at(i) < p.experts;
    float gradient = 0;
    if (exists && backward.sums_all()) {
      const float logit = core::read_float(logits, expert_at(i));
      gradient = logit_gradient(p, logit, term_of(logit), sum, 0, mean);
    }
    // Only the places whose experts are among these 32 take a turn.
    for (u32 places = __ballot_sync(core::all_lanes, is_chosen && id / strands == i); places != 0;
         places &= places - 1) {
      const int place = __ffs(static_cast<int>(places)) - 1;
      const float of_place = __shfl_sync(core::all_lanes, own, place);
      if (__shfl_sync(core::all_lanes, id, place) == expert_at(i)) gradient = of_place;
    }
    if (exists) core::store_element<C.out>(backward.out.data, backward.out.offset(token, expert_at(i)), gradient);
  }
}

template <BackwardConfig C>
__global__ void __launch_bounds__(warps* strands) route_backward(const __grid_constant__ BackwardProblem p) {
  ptx::pdl_wait_and_launch_dependents();
#pragma unroll 1
  for (i64 token = i64{blockIdx.x} * warps + core::warp_index(); token < p.forward.tokens;
       token += i64{gridDim.x} * warps) {
    differentiate_token<C>(p, token);
  }
}

}  // namespace samebits::ops::route
