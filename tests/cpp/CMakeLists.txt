include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(
  googletest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG v1.15.2
  GIT_SHALLOW ON
  FIND_PACKAGE_ARGS NAMES GTest GLOBAL)
FetchContent_MakeAvailable(googletest)
include(GoogleTest)

# Each *_test.cpp is a program, and may include the library's private headers.
file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
foreach(source IN LISTS tests)
  cmake_path(GET source STEM test)
  add_executable(${test} "${source}")
  target_include_directories(${test} PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_compile_options(${test} PRIVATE -Og)  # they take longer to optimize than to run
  target_link_libraries(${test} PRIVATE samebits OpenMP::OpenMP_CXX GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${test} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES PROPERTIES TIMEOUT 600)
endforeach()

find_package(CUDAToolkit 13 QUIET)
if(CUDAToolkit_FOUND)
  target_include_directories(abi_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(abi_test PRIVATE CUDA_DRIVER_STUB="$<TARGET_FILE:CUDA::cuda_driver>")
endif()

# Kernels run on an emulated chip, so empty files hide the wrappers of the real one's instructions.
file(GLOB wrappers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/src" "${PROJECT_SOURCE_DIR}/src/device/ptx/*")
foreach(wrapper IN LISTS wrappers)
  file(CONFIGURE OUTPUT "no_ptx/${wrapper}" CONTENT "")
endforeach()
file(GLOB emulator_sources CONFIGURE_DEPENDS emulator/*.cpp)
add_library(emulator OBJECT ${emulator_sources})
target_include_directories(emulator PRIVATE . "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(emulator PRIVATE samebits OpenMP::OpenMP_CXX)
foreach(test attention_sm100_test gemm_sm100_test)
  target_include_directories(${test} BEFORE PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/no_ptx" .)
  target_compile_options(${test} PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas -Wno-missing-field-initializers
                                         -Wno-psabi)
  target_link_libraries(${test} PRIVATE emulator)
endforeach()

# It has a folder of its own, where no other program finds it by accident.
add_library(fake_driver SHARED fake_driver/fake_driver.cpp)
target_include_directories(fake_driver PRIVATE "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY fake_driver)
foreach(test runtime_test tensor_map_test)
  target_compile_definitions(${test} PRIVATE FAKE_DRIVER="$<TARGET_FILE:fake_driver>")
  add_dependencies(${test} fake_driver)
endforeach()

# Installs the library, then builds and runs examples/cpp against that copy.
add_test(
  NAME Package.BuildsAndRunsTheExample
  COMMAND "${CMAKE_COMMAND}" "-DBUILD=${PROJECT_BINARY_DIR}" "-DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/cpp"
          "-DGENERATOR=${CMAKE_GENERATOR}" "-DMAKE=${CMAKE_MAKE_PROGRAM}" "-DCOMPILER=${CMAKE_CXX_COMPILER}"
          "-DFLAGS=${CMAKE_CXX_FLAGS}" -P "${CMAKE_CURRENT_SOURCE_DIR}/package_test.cmake")
set_tests_properties(Package.BuildsAndRunsTheExample PROPERTIES COST 100)  # the longest, so it starts first

add_executable(host_cost "${PROJECT_SOURCE_DIR}/bench/host_cost.cpp")
target_include_directories(host_cost PRIVATE . "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(host_cost PRIVATE samebits)
set_target_properties(host_cost PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
