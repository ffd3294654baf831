// Solves h[i] = decay[i] · h[i − 1] + input[i] with one scan over affine maps, as a state-space layer does.
#include <cmath>
#include <cstring>
#include <iostream>
#include <random>
#include <samebits/scan.cuh>
#include <stdexcept>
#include <vector>

namespace {

/// h ↦ scale · h + shift
struct alignas(8) Affine {
  float scale;
  float shift;
};

/// Associative, but not commutative.
struct Then {
  __device__ Affine operator()(Affine first, Affine second) const {
    return {first.scale * second.scale, fmaf(first.shift, second.scale, second.shift)};
  }
};

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

std::vector<Affine> compose(std::vector<Affine> steps) {
  const std::size_t count = steps.size();
  Affine* maps = nullptr;
  check(cudaMalloc(&maps, count * sizeof(Affine)));
  check(cudaMemcpy(maps, steps.data(), count * sizeof(Affine), cudaMemcpyHostToDevice));

  // With CUB, both calls would read: cub::DeviceScan::InclusiveScan(workspace, bytes, maps, maps, Then{}, count)
  void* workspace = nullptr;
  std::size_t bytes = 0;
  check(samebits::inclusive_scan(workspace, bytes, maps, maps, Then{}, count));
  check(cudaMalloc(&workspace, bytes));
  check(samebits::inclusive_scan(workspace, bytes, maps, maps, Then{}, count));

  check(cudaMemcpy(steps.data(), maps, count * sizeof(Affine), cudaMemcpyDeviceToHost));
  check(cudaFree(workspace));
  check(cudaFree(maps));
  return steps;
}

}  // namespace

int main() try {
  if (cudaDeviceProp gpu{}; cudaGetDeviceProperties(&gpu, 0) != cudaSuccess || gpu.major != 9) {
    std::cout << "skipped: no supported GPU\n";
    return 77;
  }
  std::mt19937 random(0);
  std::uniform_real_distribution<float> uniform(0, 1);
  std::vector<Affine> steps(1'000'000);
  for (Affine& step : steps) step = {1 - uniform(random) / 1000, uniform(random)};

  const std::vector<Affine> states = compose(steps);
  const bool repeats = std::memcmp(states.data(), compose(steps).data(), states.size() * sizeof(Affine)) == 0;
  double h = 0;
  double error = 0;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    h = steps[i].scale * h + steps[i].shift;
    error += std::abs(states[i].shift / h - 1) / steps.size();
  }
  std::cout << "mean relative error " << error << "; a second run has " << (repeats ? "the same" : "other")
            << " bits\n";
  return repeats && error < 1e-5 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
