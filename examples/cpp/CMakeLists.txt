cmake_minimum_required(VERSION 3.25)
project(samebits_example LANGUAGES CXX)
enable_testing()

find_package(samebits 0.1 REQUIRED)

add_executable(on_cpu on_cpu.cpp)
target_link_libraries(on_cpu PRIVATE samebits::samebits)
add_test(NAME on_cpu COMMAND on_cpu)

# samebits needs no toolkit. This program uses one to allocate memory and create a stream.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  add_executable(on_gpu on_gpu.cpp)
  target_link_libraries(on_gpu PRIVATE samebits::samebits CUDA::cudart_static)
  add_test(NAME on_gpu COMMAND on_gpu)
  set_tests_properties(on_gpu PROPERTIES SKIP_RETURN_CODE 77)
endif()

# A scan with your own operator is compiled by nvcc, and links nothing of samebits.
include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  add_executable(recurrence recurrence.cu)
  set_target_properties(recurrence PROPERTIES CUDA_ARCHITECTURES 90-real)
  target_link_libraries(recurrence PRIVATE samebits::scan)
  add_test(NAME recurrence COMMAND recurrence)
  set_tests_properties(recurrence PROPERTIES SKIP_RETURN_CODE 77)
endif()
