include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(
  googletest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG v1.15.2
  GIT_SHALLOW ON
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)
include(GoogleTest)

# Each *_test.cpp is a program, and may include the library's private headers.
file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
foreach(source IN LISTS tests)
  cmake_path(GET source STEM test)
  add_executable(${test} "${source}")
  target_include_directories(${test} PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(${test} PRIVATE samebits OpenMP::OpenMP_CXX GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${test} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
endforeach()
