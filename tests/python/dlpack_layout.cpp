// Compiles only if the binding's structures and constants are those of DLPack's own header, which PyTorch ships.
#include <ATen/dlpack.h>

#include <cstddef>

#include "binding/dlpack.h"

using namespace samebits::python::dlpack;

#define SAME_FIELD(Ours, ours, Theirs, theirs) \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && sizeof(Ours{}.ours) == sizeof(Theirs{}.theirs))

static_assert(sizeof(Tensor) == sizeof(DLTensor));
SAME_FIELD(Tensor, data, DLTensor, data);
SAME_FIELD(Tensor, device_type, DLTensor, device.device_type);
SAME_FIELD(Tensor, device_index, DLTensor, device.device_id);
SAME_FIELD(Tensor, rank, DLTensor, ndim);
SAME_FIELD(Tensor, code, DLTensor, dtype.code);
SAME_FIELD(Tensor, bits, DLTensor, dtype.bits);
SAME_FIELD(Tensor, lanes, DLTensor, dtype.lanes);
SAME_FIELD(Tensor, shape, DLTensor, shape);
SAME_FIELD(Tensor, strides, DLTensor, strides);
SAME_FIELD(Tensor, byte_offset, DLTensor, byte_offset);
SAME_FIELD(VersionedTensor, version.major, DLManagedTensorVersioned, version.major);
SAME_FIELD(VersionedTensor, flags, DLManagedTensorVersioned, flags);
SAME_FIELD(VersionedTensor, tensor, DLManagedTensorVersioned, dl_tensor);
SAME_FIELD(ExchangeApi, version.major, DLPackExchangeAPI, header.version.major);
SAME_FIELD(ExchangeApi, view, DLPackExchangeAPI, dltensor_from_py_object_no_sync);
SAME_FIELD(ExchangeApi, current_stream, DLPackExchangeAPI, current_work_stream);

static_assert(major_version == DLPACK_MAJOR_VERSION && read_only_flag == DLPACK_FLAG_BITMASK_READ_ONLY);
static_assert(device::cpu == kDLCPU && device::cuda == kDLCUDA);
static_assert(device::cuda_host == kDLCUDAHost && device::cuda_managed == kDLCUDAManaged);

constexpr bool same(Code ours, DLDataTypeCode theirs) { return static_cast<int>(ours) == theirs; }
static_assert(same(Code::integer, kDLInt) && same(Code::unsigned_integer, kDLUInt) && same(Code::boolean, kDLBool));
static_assert(same(Code::ieee_float, kDLFloat) && same(Code::bfloat, kDLBfloat));
static_assert(same(Code::float8_e4m3fn, kDLFloat8_e4m3fn) && same(Code::float8_e5m2, kDLFloat8_e5m2));
static_assert(same(Code::float8_e8m0fnu, kDLFloat8_e8m0fnu) && same(Code::float4_e2m1fn, kDLFloat4_e2m1fn));
