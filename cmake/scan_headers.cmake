# Copies what samebits/scan.cuh includes from src/ to SCAN_INCLUDE_DIR/samebits/detail/, and points the copies at each
# other. So a caller's include path gains no common names. It also runs as a script.
cmake_policy(VERSION 3.25)
include("${CMAKE_CURRENT_LIST_DIR}/includes.cmake")
with_includes(private_headers ops/scan/gpu/custom.cuh)
list(FILTER private_headers EXCLUDE REGEX "^samebits/")

set(scan_headers "")
foreach(header IN LISTS private_headers)
  path_of_header("${header}" path)
  list(APPEND scan_headers "${path}")
  file(READ "${path}" text)
  string(REGEX REPLACE "#include \"((common|device|ops)/)" "#include \"samebits/detail/\\1" text "${text}")
  file(CONFIGURE OUTPUT "${SCAN_INCLUDE_DIR}/samebits/detail/${header}" CONTENT "@text@" @ONLY)
endforeach()
