// OpenMP's own declarations. clang-tidy has no <omp.h>, and can't read GCC's.
#pragma once

extern "C" int omp_get_max_threads();
extern "C" void omp_set_num_threads(int count);
