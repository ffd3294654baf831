// The representative set: what `samebits precompile --arch` builds, and the machine-code tests read.
#include "ops/kernels.h"

#include "common/fail.h"

namespace samebits {

std::vector<Kernel> representative_kernels(std::string_view arch) {
  if (arch != "sm_90a") fail(Error::Kind::value, "arch is \"", arch, "\", but there are kernels only for \"sm_90a\"");
  std::vector<Kernel> kernels;
  ops::gemm::add_representatives(kernels);
  ops::moe::add_representatives(kernels);
  ops::attention::add_representatives(kernels);
  ops::gdn::add_representatives(kernels);
  ops::conv::add_representatives(kernels);
  ops::quantize::add_representatives(kernels);
  ops::repack::add_representatives(kernels);
  ops::rows::add_representatives(kernels);
  ops::scan::add_representatives(kernels);
  return kernels;
}

}  // namespace samebits
