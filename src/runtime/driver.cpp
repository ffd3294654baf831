#include "runtime/driver.h"

#include <array>

#include "samebits/text.h"

namespace samebits::runtime::cu {
namespace {

std::string explain(const Driver& api, int code) {
  const char* name = nullptr;
  const char* words = nullptr;
  const bool known =
      api.get_error_name.unchecked(code, &name) == 0 && api.get_error_string.unchecked(code, &words) == 0;
  return known ? concat(name, " (", words, ")") : concat("error ", code);
}

Driver open() try {
  Driver api{.library = Library("libcuda.so.1")};
  if (const int code = api.init.unchecked(0); code != 0) fail(Error::Kind::unsupported, explain(api, code));
  return api;
} catch (const Error& error) {
  fail(Error::Kind::unsupported, "no usable NVIDIA driver: ", error.what());
}

}  // namespace

const Driver& driver() {
  static const Driver api = open();
  return api;
}

void fail_call(const char* what, int code) { fail(Error::Kind::runtime, what, " failed: ", explain(driver(), code)); }

std::string version() {
  int number = 0;
  driver().get_version(&number);
  return concat(number / 1000, '.', number % 1000 / 10);
}

int device_count() {
  int count = 0;
  driver().device_count(&count);
  return count;
}

Device device_at(int index) {
  Device device = 0;
  driver().device_get(&device, index);
  return device;
}

int attribute(Device device, DeviceAttribute which) {
  int value = 0;
  driver().device_attribute(&value, which, device);
  return value;
}

Capability capability_of(Device device) {
  return {.major = attribute(device, DeviceAttribute::major),
          .minor = attribute(device, DeviceAttribute::minor),
          .shared_bytes = attribute(device, DeviceAttribute::max_shared_bytes)};
}

GpuInfo describe(int index) {
  const Device device = device_at(index);
  std::array<char, 256> name{};
  driver().device_name(name.data(), name.size() - 1, device);
  std::size_t memory_bytes = 0;
  driver().device_memory(&memory_bytes, device);
  const Capability capability = capability_of(device);
  GpuInfo info = {.index = index,
                  .name = name.data(),
                  .major = capability.major,
                  .minor = capability.minor,
                  .sms = attribute(device, DeviceAttribute::sms),
                  .memory_bytes = static_cast<i64>(memory_bytes)};
  try {
    const Target target = target_of(concat(samebits::Device::cuda(index), " is ", info.name), capability);
    info.supported = true;
    info.arch = target.arch->name;
    info.code = target.code();
  } catch (const Error& error) {
    info.error = error.what();
  }
  return info;
}

}  // namespace samebits::runtime::cu
