// The part of DLPack's version 1 ABI that the binding reads. The layouts are fixed by that standard.
#pragma once

#include <cstdint>

namespace samebits::python::dlpack {

inline constexpr std::uint32_t major_version = 1;
inline constexpr std::uint64_t read_only_flag = 1;

namespace device {
inline constexpr std::int32_t cpu = 1;
inline constexpr std::int32_t cuda = 2;
inline constexpr std::int32_t cuda_host = 3;
inline constexpr std::int32_t cuda_managed = 13;
}  // namespace device

enum class Code : std::uint8_t {
  integer = 0,
  unsigned_integer = 1,
  ieee_float = 2,
  bfloat = 4,
  boolean = 6,
  float8_e4m3fn = 10,
  float8_e5m2 = 12,
  float8_e8m0fnu = 14,
  float4_e2m1fn = 17,
};

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

struct Tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_index;
  std::int32_t rank;
  Code code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;  // in elements; null means dense
  std::uint64_t byte_offset;
};

/// What a capsule named "dltensor_versioned" points to. One named "dltensor" points to a `Tensor`.
struct VersionedTensor {
  Version version;
  void* owner;
  void (*deleter)(VersionedTensor*);
  std::uint64_t flags;
  Tensor tensor;
};

/// What a type's `__dlpack_c_exchange_api__` points to. A function that fails returns -1 and sets a Python error.
struct ExchangeApi {
  Version version;
  const ExchangeApi* older;
  void* allocate;
  void* export_owned;
  void* import_owned;
  int (*view)(void* object, Tensor* tensor);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_index, void** stream);
};

}  // namespace samebits::python::dlpack
