// `merged_gemm`: each part is checked and reduced as a product of its own.
#include <array>

#include "common/blocks.h"
#include "ops/gemm/check.h"
#include "ops/gemm/common/plan.h"
#include "samebits/merged_gemm.h"

namespace samebits {
namespace ops::gemm {
namespace {

using enum Error::Kind;

constexpr const char* part_names[] = {"first", "second", "third"};
constexpr const char* scale_names[] = {"first.scale", "second.scale", "third.scale"};
constexpr const char* bias_names[] = {"first_bias", "second_bias", "third_bias"};

/// An error of `gemm`'s calls the part `b`.
auto blaming(std::size_t part, const auto& check) try { return check(); } catch (const Error& error) {
  fail(error.kind(), "with ", part_names[part], " as b of gemm: ", error.what());
}

void check_gated(std::span<const GemmPart> parts, const Activation& activation) {
  if (parts.size() != 2 || activation.interleaved) {
    fail(value, "the activation is gated; it needs two parts, the gates and the up values, and no interleaving");
  }
  const Operand& gates = parts[0].b;
  const Operand& up = parts[1].b;
  if (gates.data.shape != up.data.shape || gates.format != up.format ||
      element_type(gates.format, gates.data.dtype) != element_type(up.format, up.data.dtype)) {
    fail(value, "first is ", gates.format, ' ', gates.data.dtype, ' ', gates.data.shape, " and second is ", up.format,
         ' ', up.data.dtype, ' ', up.data.shape, "; under a gated activation they must be alike");
  }
  if (parts[0].bias.has_value() != parts[1].bias.has_value()) {
    fail(value, "only one part has a bias; under a gated activation both must, or neither");
  }
}

class Merged final : public Operation {
 public:
  Merged(const Operand& a, std::span<const GemmPart> parts, const MutableTensorView& out,
         const MergedGemmOptions& options)
      : Operation(a.data.device), a_(a), out_(out), options_(options) {
    const Dims shape = merged_gemm_output(a, parts, options).shape;
    check::tensor({"out", out}, check::floats, device());
    check::shape({"out", out}, shape);
    check::dense_rows({"out", out});
    if (options.preactivation) check_preactivation(*options.preactivation, a, shape, options.activation);
    for (const GemmPart& part : parts) {
      if (part.bias) check::vector(bias_names[count_], part.bias, part.b.data.shape[0], check::floats, device());
      parts_[count_++] = part;
    }
  }

  void list_memory(check::Footprint& memory) const override {
    memory.reads("a", "a.scale", a_);
    for (std::size_t i = 0; i < count_; ++i) {
      memory.reads(part_names[i], scale_names[i], part(i).b);
      memory.reads(bias_names[i], part(i).bias);
    }
    memory.writes({"out", out_});
    if (options_.preactivation) memory.writes({"preactivation", *options_.preactivation});
  }

  void plan(Plan& plan) const override {
    if (is_gated(options_.activation.kind)) return plan_product(gated_product(), plan);
    std::array<Problem, max_merged> products;
    for (i64 i = 0, column = 0; i < static_cast<i64>(count_); column += products[i++].n()) {
      products[i] = product(i, column, options_.activation);
    }
    plan_side_by_side({products.data(), count_}, plan);
  }

 private:
  [[nodiscard]] const GemmPart& part(std::size_t i) const { return *parts_[i]; }  // NOLINT(*-unchecked-optional-access)

  /// Its columns of the output start at `column`.
  [[nodiscard]] Problem product(std::size_t i, i64 column, const Activation& activation) const {
    const auto columns_of = [&](MutableTensorView view) {
      view.data = reinterpret_cast<void*>(reinterpret_cast<i64>(view.data) + column * size_of(view.dtype));
      view.shape[1] = part(i).b.data.shape[0];
      return view;
    };
    GemmOptions options = {.bias = part(i).bias, .activation = activation, .tuning = options_.tuning};
    if (options_.preactivation) options.preactivation = columns_of(*options_.preactivation);
    return reduce({a_, part(i).b, std::nullopt, columns_of(out_), options});
  }

  /// The kernels load the gates and the up values apart anyway.
  [[nodiscard]] Problem gated_product() const {
    Problem problem = product(0, 0, {});
    const Problem up = product(1, 0, {});
    problem.activation = options_.activation;
    problem.up = up.b;
    problem.up_bias = up.bias;
    // The halves' scales differ, so they count as varying. The stride is that of an axis of extent 1.
    if (matrix_scale(part(0).b) != nullptr) problem.b.scales.stride[0] = 1;
    return problem;
  }

  Operand a_;
  std::array<std::optional<GemmPart>, max_merged> parts_;
  std::size_t count_ = 0;
  MutableTensorView out_;
  MergedGemmOptions options_;
};

}  // namespace
}  // namespace ops::gemm

OutputSpec merged_gemm_output(const Operand& a, std::span<const GemmPart> parts, const MergedGemmOptions& options) {
  using namespace ops::gemm;
  if (parts.size() < 2 || parts.size() > max_merged)
    fail(value, "there are ", parts.size(), " parts; there must be 2 or 3");
  if (a.data.rank() != 2) fail(value, "a has shape ", a.data.shape, "; it must be [M, K]");
  OutputSpec spec = {{a.data.shape[0], 0}, dequantized_type(a.data.dtype)};
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Operand& b = parts[i].b;
    if (b.data.rank() != 2) fail(value, part_names[i], " has shape ", b.data.shape, "; it must be [N, K]");
    spec.shape[1] += blaming(i, [&] { return result_of(a, b, {}, false); }).shape[1];
  }
  check::activation(options.activation);
  if (!is_gated(options.activation.kind)) return spec;
  check_gated(parts, options.activation);
  spec.shape[1] /= 2;
  return spec;
}

Call merged_gemm_call(const Operand& a, std::span<const GemmPart> parts, const MutableTensorView& out,
                      const MergedGemmOptions& options) {
  return ops::make_call<ops::gemm::Merged>("merged_gemm", a, parts, out, options);
}

}  // namespace samebits
