// The representative set: what `samebits precompile --arch` builds, and the machine-code tests read.
#include "ops/kernels.h"

#include "runtime/architectures.h"

namespace samebits {

std::vector<Kernel> representative_kernels(std::string_view arch) {
  const runtime::Architecture& target = runtime::architecture_named(arch);
  std::vector<Kernel> kernels;
  target.has_tcgen05() ? ops::gemm::add_sm100_representatives(kernels) : ops::gemm::add_representatives(kernels);
  ops::moe::add_representatives(kernels);
  ops::attention::add_representatives(kernels, target);
  ops::gdn::add_representatives(kernels, target);
  ops::conv::add_representatives(kernels);
  ops::quantize::add_representatives(kernels);
  ops::repack::add_representatives(kernels);
  ops::rows::add_representatives(kernels);
  ops::scan::add_representatives(kernels);
  return kernels;
}

}  // namespace samebits
