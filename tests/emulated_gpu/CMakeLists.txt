# The stand-in driver. It has its own copy of the tensor core's model, so that it is fast in every type of build.
file(GLOB machine_sources CONFIGURE_DEPENDS instructions/*.cpp machine/*.cpp ptx/*.cpp)
add_library(emulated_driver MODULE driver.cpp ${machine_sources} "${PROJECT_SOURCE_DIR}/src/cpu/tensor_core.cpp")
target_include_directories(emulated_driver PRIVATE . "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
target_compile_options(emulated_driver PRIVATE -O2 -ftree-vectorize -fwrapv -fno-math-errno)
# It lets loops with conditions become vector code. In the model, GCC 12 would then keep the sign of a truncated zero.
set_source_files_properties(${machine_sources} PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(emulated_driver PRIVATE "${PROJECT_SOURCE_DIR}/src/cpu/tensor_core_avx2.cpp")
  target_compile_options(emulated_driver PRIVATE -march=x86-64-v3)
endif()
target_link_options(emulated_driver PRIVATE LINKER:--no-undefined)
set_target_properties(emulated_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1 CXX_VISIBILITY_PRESET hidden
                                                 VISIBILITY_INLINES_HIDDEN ON)

file(GLOB test_sources CONFIGURE_DEPENDS tests/*.cpp)
add_executable(emulated_gpu_test ${test_sources})
target_include_directories(emulated_gpu_test PRIVATE . "${PROJECT_SOURCE_DIR}/src")
target_compile_options(emulated_gpu_test PRIVATE -Og)
target_link_libraries(emulated_gpu_test PRIVATE samebits GTest::gmock GTest::gtest_main)
gtest_discover_tests(emulated_gpu_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)

# These programs find the stand-in through a run path of the old kind, which comes before LD_LIBRARY_PATH.
foreach(test emulated_gpu_test first_use_test)
  set_target_properties(${test} PROPERTIES BUILD_RPATH "${CMAKE_CURRENT_BINARY_DIR}")
  target_link_options(${test} PRIVATE LINKER:--disable-new-dtags)
  add_dependencies(${test} emulated_driver)
endforeach()

if(NOT TARGET _core)
  return()
endif()

# The extension's objects, linked again with extension.cpp.
set(run_symbol _ZNK8samebits4Call3runERKNS_9ExecutionERKSt8functionIFPvmEE)
set(writes_symbol _ZN8samebits5check9Footprint6writesERKNS0_5NamedE)
add_library(emulated_gpu MODULE extension.cpp $<TARGET_OBJECTS:_core>)
target_include_directories(emulated_gpu PRIVATE . "${PROJECT_SOURCE_DIR}/src")
target_compile_options(emulated_gpu PRIVATE -O2 -fno-access-control)
target_compile_definitions(emulated_gpu PRIVATE RUN_SYMBOL="${run_symbol}" WRITES_SYMBOL="${writes_symbol}"
                                                DRIVER_PATH="$<TARGET_FILE:emulated_driver>")
get_target_property(libraries _core LINK_LIBRARIES)
list(FILTER libraries EXCLUDE REGEX "^Python::")  # the interpreter has these symbols
target_link_libraries(emulated_gpu PRIVATE ${libraries})
target_link_options(emulated_gpu PRIVATE LINKER:--exclude-libs,ALL
                    LINKER:--wrap=dlopen,--wrap=${run_symbol},--wrap=${writes_symbol})
set_target_properties(emulated_gpu PROPERTIES OUTPUT_NAME _core PREFIX "" CXX_VISIBILITY_PRESET hidden)
add_dependencies(emulated_gpu emulated_driver _core)
