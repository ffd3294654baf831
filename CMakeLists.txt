cmake_minimum_required(VERSION 3.25)
project(samebits VERSION 0.1.0 LANGUAGES CXX)

option(SAMEBITS_BUILD_TESTS "Build the C++ tests and benchmarks" OFF)
option(SAMEBITS_BUILD_PYTHON "Build the Python extension, which installs as the component python" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# A multiply and an add that the compiler fused would change a result's bits.
add_compile_options(-ffp-contract=off -Wall -Wextra)

include(GNUInstallDirs)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/binding\\.cpp$")  # these belong to the Python extension
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_sources ${sources})
  list(FILTER avx2_sources INCLUDE REGEX "_avx2\\.cpp$")
  set_source_files_properties(${avx2_sources} PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
else()
  list(FILTER sources EXCLUDE REGEX "_avx2\\.cpp$")
endif()

# Each folder of src/ops/ that has an api.cpp is an operator.
file(GLOB operators CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/src/ops" src/ops/*/api.cpp)
list(TRANSFORM operators REPLACE "(.+)/api.cpp" "SB_OPERATOR(\\1)\n")
string(JOIN "" operators ${operators})
file(CONFIGURE OUTPUT generated/operators.inc CONTENT "${operators}")

# The library carries every kernel, and all that kernels include, as text for NVRTC.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS src/*.cuh src/*.h include/*.h)
set(embedded "${PROJECT_BINARY_DIR}/generated/embedded_sources.cpp")
add_custom_command(
  OUTPUT "${embedded}"
  COMMAND "${CMAKE_COMMAND}" "-DOUTPUT=${embedded}" -P "${PROJECT_SOURCE_DIR}/cmake/embed.cmake"
  DEPENDS ${headers} cmake/embed.cmake cmake/includes.cmake
  COMMENT "Embedding the kernel sources"
  VERBATIM)

add_library(samebits STATIC ${sources} "${embedded}")
add_library(samebits::samebits ALIAS samebits)
target_compile_features(samebits PUBLIC cxx_std_20)
# Position-independent code would otherwise inline no function that another file can see.
target_compile_options(samebits PRIVATE -fno-semantic-interposition)
target_compile_definitions(samebits PRIVATE SAMEBITS_VERSION="${PROJECT_VERSION}")
target_include_directories(
  samebits
  PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>"
  PRIVATE src "${PROJECT_BINARY_DIR}/generated")
target_link_libraries(samebits PRIVATE OpenMP::OpenMP_CXX Threads::Threads ${CMAKE_DL_LIBS})

# samebits/scan.cuh, for a caller's nvcc.
set(SCAN_INCLUDE_DIR "${PROJECT_BINARY_DIR}/include")
include(cmake/scan_headers.cmake)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${scan_headers})
add_library(samebits_scan INTERFACE)
add_library(samebits::scan ALIAS samebits_scan)
set_target_properties(samebits_scan PROPERTIES EXPORT_NAME scan)
target_compile_features(samebits_scan INTERFACE cuda_std_20)
target_compile_options(samebits_scan INTERFACE "$<$<COMPILE_LANG_AND_ID:CUDA,NVIDIA>:--expt-relaxed-constexpr>")
target_include_directories(
  samebits_scan INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include;${PROJECT_BINARY_DIR}/include>"
                          "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")

include(cmake/install.cmake)
if(SAMEBITS_BUILD_PYTHON)
  add_subdirectory(python)
endif()

if(SAMEBITS_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/emulated_gpu)
endif()
