#include "layer.h"

int main() try {
  const std::vector<Bf16> x = make_x();
  const std::vector<Bf16> weight = make_weight();
  std::vector<Bf16> hidden(x.size());
  std::vector<float> out(x.size());
  run_layer(x.data(), weight.data(), hidden.data(), out.data(), samebits::Device::cpu());
  return report(out);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
