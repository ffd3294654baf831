// Queries and compiles, as plain tuples. samebits/runtime.py names their fields.
#include "samebits/runtime.h"

#include <string>
#include <utility>
#include <vector>

#include "arguments.h"
#include "module.h"
#include "samebits/attention.h"
#include "samebits/conv.h"
#include "samebits/gdn.h"
#include "samebits/grouped_gemm.h"
#include "samebits/moe.h"
#include "samebits/quantize.h"
#include "samebits/scan.h"

namespace samebits::python {
namespace {

using nb::handle;

/// Decodes as Python decodes a path, since some of these strings are paths or quote one.
nb::object to_str(std::string_view text) {
  return nb::steal(PyUnicode_DecodeFSDefaultAndSize(text.data(), static_cast<Py_ssize_t>(text.size())));
}

template <class Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release unlocked;
  return work();
}

nb::list to_list(const std::vector<Kernel>& kernels) {
  nb::list list;
  for (const Kernel& kernel : kernels) {
    list.append(nb::make_tuple(to_str(kernel.name), to_str(kernel.header), to_str(kernel.expression)));
  }
  return list;
}

nb::tuple describe_driver() {
  const DriverInfo driver = without_gil(driver_info);
  nb::list gpus;
  for (const GpuInfo& gpu : driver.gpus) {
    gpus.append(
        nb::make_tuple(gpu.index, to_str(gpu.name), gpu.major, gpu.minor, gpu.sms, gpu.memory_bytes, gpu.supported));
  }
  return nb::make_tuple(to_str(driver.version), gpus, to_str(driver.error));
}

nb::list list_architectures() {
  nb::list list;
  for (const ArchitectureInfo& arch : architectures())
    list.append(nb::make_tuple(to_str(arch.name), arch.major, arch.minor, arch.tested));
  return list;
}

nb::tuple describe_nvrtc() {
  const NvrtcInfo nvrtc = without_gil(nvrtc_info);
  return nb::make_tuple(to_str(nvrtc.version), to_str(nvrtc.path), to_str(nvrtc.error));
}

nb::tuple describe_cpu() {
  const CpuInfo cpu = cpu_info();
  return nb::make_tuple(cpu.threads, to_str(cpu.instruction_set));
}

void hint_nvrtc(handle folder) {
  const auto path = nb::steal<nb::bytes>(PyUnicode_EncodeFSDefault(folder.ptr()));
  if (!path.is_valid()) throw nb::python_error();
  set_nvrtc_hint({path.c_str(), path.size()});
}

nb::tuple compile_kernel(handle name, handle header, handle expression, handle arch) {
  const Kernel kernel = {.name = std::string(to_text({"kernel", "name"}, name)),
                         .header = std::string(to_text({"kernel", "header"}, header)),
                         .expression = std::string(to_text({"kernel", "expression"}, expression))};
  const std::string_view target = to_text("arch", arch);
  const CompiledKernel compiled = without_gil([&] { return compile(kernel, target); });
  return nb::make_tuple(nb::bytes(compiled.cubin.data(), compiled.cubin.size()), to_str(compiled.log), compiled.cached);
}

nb::list list_representatives(handle arch) { return to_list(representative_kernels(to_text("arch", arch))); }

/// A dense tensor on a GPU, with no memory. The plans below return its kernels and its workspace's size.
MutableTensorView imagined(const Dims& shape, DType dtype) { return {nullptr, dtype, shape, Device::cuda()}; }

MutableTensorView imagined_output(const OutputSpec& spec, handle out_dtype) {
  return imagined(spec.shape, unless_none(to_dtype, "out_dtype", out_dtype).value_or(spec.dtype));
}

Operand imagined_operand(Name shape_name, handle shape, Name dtype_name, handle dtype) {
  const TensorView data = imagined(to_dims(shape_name, shape), to_dtype(dtype_name, dtype));
  return is_fp8(data.dtype) ? Operand(data, imagined({}, DType::f32), Format::fp8_tensor) : Operand(data);
}

/// The same data, with the scales of `format`.
Operand in_format(const Operand& operand, Format format, int axis = -1) {
  const TensorView values = imagined(operand.data.shape, DType::bf16);
  const OutputSpec scale = quantize_output(values, {.format = format, .axis = axis}).scale;
  return {operand.data, imagined(scale.shape, scale.dtype), format, axis};
}

/// `shape` is that of the values. An FP4 format decides the data's type.
Operand imagined_matrices(Name shape_name, handle shape, Name dtype_name, handle dtype, Name format_name,
                          handle format) {
  Operand operand = imagined_operand(shape_name, shape, dtype_name, dtype);
  if (format.is_none()) return operand;
  const Format chosen = to_format(format_name, format);
  const QuantizeOutput spec = quantize_output(imagined(operand.data.shape, DType::bf16), {.format = chosen});
  operand = in_format(operand, chosen);
  if (is_fp4(chosen)) operand.data = imagined(spec.data.shape, spec.data.dtype);
  if (spec.global_scale) operand.global_scale = imagined({}, DType::f32);
  return operand;
}

/// Makes `[..., N, K]` a view of a dense `[..., K, N]`.
void transpose(TensorView& matrices) {
  matrices.strides[-2] = 1;
  matrices.strides[-1] = matrices.shape[-2];
}

nb::tuple plan_gemm(handle a_shape, handle b_shape, handle dtype, handle b_dtype, handle out_dtype, handle b_transposed,
                    handle a_format, handle b_format, handle activation, handle residual_dtype, handle out_format,
                    handle measure, handle grouped, handle tuning, handle arch) {
  const Operand a = imagined_matrices("a_shape", a_shape, "dtype", dtype, "a_format", a_format);
  Operand b = imagined_matrices("b_shape", b_shape, "b_dtype", b_dtype, "b_format", b_format);
  const bool in_groups = to_flag("grouped", grouped);
  const auto output = in_groups ? grouped_gemm_output : gemm_output;
  GemmOptions options = {.activation = to_activation(activation), .tuning = to_gemm_tuning(tuning)};
  const Dims result = output(a, b, options).shape;
  if (!residual_dtype.is_none()) options.residual = imagined(result, to_dtype("residual_dtype", residual_dtype));
  if (!out_format.is_none()) {
    QuantizeOptions& how = options.quantize.emplace(QuantizeOptions{.format = to_format("out_format", out_format)});
    if (!to_flag("measure", measure)) how.scale = 1.0F;
    if (how.format == Format::nvfp4) how.global_scale = imagined({}, DType::f32);
    const OutputSpec scales = (in_groups ? grouped_gemm_out_scales : gemm_out_scales)(a, b, options);
    options.out_scales = imagined(scales.shape, scales.dtype);
  }
  const MutableTensorView out = imagined_output(output(a, b, options), out_dtype);
  if (to_flag("b_transposed", b_transposed)) transpose(b.data);
  if (!in_groups) {
    return nb::make_tuple(to_list(gemm_kernels(a, b, out, options, to_text("arch", arch))),
                          gemm_workspace_bytes(a, b, out, options));
  }
  const RowGroups groups = {imagined({b.data.shape[0] + 1}, DType::i32)};
  return nb::make_tuple(to_list(grouped_gemm_kernels(a, b, groups, out, options, to_text("arch", arch))),
                        grouped_gemm_workspace_bytes(a, b, groups, out, options));
}

nb::tuple plan_moe(handle ids_shape, handle w_gate_up_shape, handle w_down_shape, handle dtype, handle w_dtype,
                   handle x_format, handle w_format, handle w_transposed, handle activation, handle hidden_scale,
                   handle ids_dtype, handle out_dtype, handle arch) {
  const auto weights = [&](const char* name, handle shape) {
    Operand operand = imagined_matrices(name, shape, "w_dtype", w_dtype, "w_format", w_format);
    if (operand.data.rank() != 3) fail(Error::Kind::value, name, " is ", operand.data.shape, "; it must have 3 axes");
    if (to_flag("w_transposed", w_transposed)) transpose(operand.data);
    return operand;
  };
  const Experts experts = {weights("w_gate_up_shape", w_gate_up_shape), weights("w_down_shape", w_down_shape)};
  const Dims pairs = to_dims("ids_shape", ids_shape);
  const Routing routing = {imagined(pairs, to_dtype("ids_dtype", ids_dtype)), imagined(pairs, DType::f32)};
  const nb::tuple x_shape = to_tuple({pairs[0], experts.down.data.shape[1]});
  const Operand x = imagined_matrices("x", x_shape, "dtype", dtype, "x_format", x_format);
  MoeOptions options = {.activation = to_activation(activation)};
  if (to_flag("hidden_scale", hidden_scale)) options.hidden_scale = 1.0F;
  const MutableTensorView out = imagined_output(moe_output(x), out_dtype);
  return nb::make_tuple(to_list(moe_kernels(x, experts, routing, out, options, to_text("arch", arch))),
                        moe_workspace_bytes(x, experts, routing, out, options));
}

/// A 16-bit operand stays as it is.
Operand as_mxfp8(const Operand& operand, int axis) {
  return is_fp8(operand.data.dtype) ? in_format(operand, Format::mxfp8, axis) : operand;
}

/// Operands of three axes are packed, and `max_pages` makes K and V paged.
AttentionOptions imagined_layout(const Dims& q, const Dims& k, handle sequences, handle max_pages) {
  const std::int64_t count = unless_none(to_int, "sequences", sequences).value_or(q.rank() == 4 ? q[0] : -1);
  if (count < 0 || (q.rank() == 4 && count != q[0])) {
    fail(Error::Kind::value, "sequences is ", nb::repr(sequences).c_str(), " and q_shape is ", q,
         "; it must be the number of sequences, which a packed q needs");
  }
  AttentionOptions options;
  if (q.rank() == 3) options.q_offsets = imagined({count + 1}, DType::i32);
  if (k.rank() == 3) options.kv_offsets = imagined({count + 1}, DType::i32);
  if (const auto width = unless_none(to_int64, "max_pages", max_pages)) {
    options.page_table = imagined({count, *width}, DType::i32);
    options.kv_lens = imagined({count}, DType::i32);
  }
  // Keys that start within a tile may reach into one more, so the answer then holds with or without positions.
  options.kv_positions = imagined({count}, DType::i32);
  return options;
}

nb::tuple plan_attention(handle q_shape, handle k_shape, handle v_shape, handle dtype, handle k_dtype, handle v_dtype,
                         handle out_dtype, handle return_lse, handle softcap, handle sequences, handle max_pages,
                         handle mxfp8, handle head_scales, handle arch) {
  Operand q = imagined_operand("q_shape", q_shape, "dtype", dtype);
  Operand k = imagined_operand("k_shape", k_shape, "k_dtype", k_dtype);
  Operand v = imagined_operand("v_shape", v_shape, "v_dtype", v_dtype);
  if (to_flag("mxfp8", mxfp8)) {
    q = as_mxfp8(q, -1);
    k = as_mxfp8(k, -1);
    v = as_mxfp8(v, -3);
  }
  if (to_flag("head_scales", head_scales) && q.data.rank() > 1) {
    q = {q.data, imagined({q.data.shape[-2]}, DType::f32), Format::fp8_tensor};
  }
  const MutableTensorView out = imagined_output(attention_output(q, k, v), out_dtype);
  AttentionOptions options = imagined_layout(q.data.shape, k.data.shape, sequences, max_pages);
  options.softcap = unless_none(to_float, "softcap", softcap);
  if (to_flag("return_lse", return_lse)) options.lse = imagined(attention_lse(q).shape, DType::f32);
  return nb::make_tuple(to_list(attention_kernels(q, k, v, out, options, to_text("arch", arch))),
                        attention_workspace_bytes(q, k, v, out, options));
}

nb::tuple plan_gdn(handle prefill, handle q_shape, handle v_shape, handle dtype, handle state_dtype, handle sequences,
                   handle snapshots, handle arch) {
  const TensorView q = imagined(to_dims("q_shape", q_shape), to_dtype("dtype", dtype));
  const MutableTensorView v = imagined(to_dims("v_shape", v_shape), q.dtype);
  if (q.rank() != v.rank() || q.rank() < 3 || q.rank() > 4) {
    fail(Error::Kind::value, "q_shape is ", q.shape, " and v_shape is ", v.shape, "; both must have 3 or 4 axes");
  }
  const bool packed = q.rank() == 3;
  const std::int64_t count = packed ? to_int("sequences", sequences) : q.shape[0];
  const TensorView g =
      imagined(packed ? Dims{v.shape[0], v.shape[1]} : Dims{v.shape[0], v.shape[1], v.shape[2]}, q.dtype);
  const MutableTensorView state =
      imagined({count, v.shape[-2], v.shape[-1], q.shape[-1]}, to_dtype("state_dtype", state_dtype));
  GdnOptions options;
  if (packed) options.sequences.offsets = imagined({count + 1}, DType::i32);
  if (to_flag("snapshots", snapshots)) options.sequences.snapshot_slots = imagined({count, q.shape[-3]}, DType::i32);
  if (!to_flag("prefill", prefill))
    return nb::make_tuple(to_list(gdn_decode_kernels(q, q, v, g, g, state, v, options)), 0);
  return nb::make_tuple(to_list(gdn_prefill_kernels(q, q, v, g, g, state, v, options, to_text("arch", arch))),
                        gdn_prefill_workspace_bytes(q, q, v, g, g, state, v, options));
}

nb::list plan_conv(handle channel_count, handle tap_count, handle dtype, handle weight_dtype, handle activation,
                   handle history) {
  const std::int64_t channels = to_int("channels", channel_count);
  const std::int64_t width = to_int("width", tap_count);
  const MutableTensorView x = imagined({2, 2, channels}, to_dtype("dtype", dtype));
  const MutableTensorView state =
      imagined({2, channels, unless_none(to_int64, "history", history).value_or(width - 1)}, x.dtype);
  return to_list(causal_conv1d_kernels(x, imagined({channels, width}, to_dtype("weight_dtype", weight_dtype)), state, x,
                                       {.activation = to_activation(activation)}));
}

nb::tuple plan_quantize(handle shape, handle dtype, handle format, handle axis, handle element, handle measure) {
  const TensorView x = imagined(to_dims("shape", shape), to_dtype("dtype", dtype));
  QuantizeOptions options = {.format = to_format("format", format), .axis = to_int("axis", axis)};
  if (!to_flag("measure", measure)) options.scale = 1.0F;
  const MutableTensorView data = imagined(quantize_output(x, options).data.shape, to_element(element, options.format));
  return nb::make_tuple(to_list(quantize_kernels(x, data, options)), quantize_workspace_bytes(x, data, options));
}

nb::tuple plan_scan(handle shape, handle dtype, handle op, handle axis, handle reverse, handle offsets, handle keys,
                    handle out_dtype) {
  const TensorView x = imagined(to_dims("shape", shape), to_dtype("dtype", dtype));
  ScanOptions options = {.op = to_scan_op(op), .axis = to_int("axis", axis), .reverse = to_flag("reverse", reverse)};
  if (to_flag("offsets", offsets)) options.offsets = imagined({2}, DType::i32);
  if (to_flag("keys", keys)) options.keys = imagined(x.shape, DType::i32);
  const MutableTensorView out = imagined_output(scan_output(x, options), out_dtype);
  return nb::make_tuple(to_list(scan_kernels(x, out, options)), scan_workspace_bytes(x, out, options));
}

}  // namespace

void define_runtime(nb::module_& module) {
  module.attr("version") = to_str(version());
  module.attr("numerics_version") = numerics_version;
  module.def("cache_folder", [] { return to_str(cache_folder()); });
  define(module, "driver_info", describe_driver);
  define(module, "architectures", list_architectures);
  define(module, "nvrtc_info", describe_nvrtc);
  define(module, "cpu_info", describe_cpu);
  define(module, "set_nvrtc_hint", hint_nvrtc);
  define(module, "compile", compile_kernel);
  define(module, "compile_count", compile_count);
  define(module, "representative_kernels", list_representatives);
  define(module, "plan_gemm", plan_gemm);
  define(module, "plan_moe", plan_moe);
  define(module, "plan_attention", plan_attention);
  define(module, "plan_gdn", plan_gdn);
  define(module, "plan_causal_conv1d", plan_conv);
  define(module, "plan_quantize", plan_quantize);
  define(module, "plan_scan", plan_scan);
}

}  // namespace samebits::python
