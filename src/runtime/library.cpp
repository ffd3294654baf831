#include "runtime/library.h"

#include <dlfcn.h>
#include <link.h>

#include "samebits/text.h"

namespace samebits::runtime {

Library::Library(const std::string& file) : handle_(dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) fail(Error::Kind::unsupported, dlerror());
}

void* Library::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail(Error::Kind::unsupported, path(), " has no function ", name);
  return address;
}

std::string Library::path() const {
  link_map* map = nullptr;
  dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map));
  return map->l_name;
}

}  // namespace samebits::runtime
