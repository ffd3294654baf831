# The C++ package, for find_package(samebits).
include(CMakePackageConfigHelpers)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/samebits")
write_basic_package_version_file(samebits-config-version.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS samebits samebits_scan EXPORT samebits-targets)
install(DIRECTORY include/samebits "${SCAN_INCLUDE_DIR}/samebits" TYPE INCLUDE)
install(EXPORT samebits-targets NAMESPACE samebits:: DESTINATION "${package_folder}")
install(FILES cmake/samebits-config.cmake "${PROJECT_BINARY_DIR}/samebits-config-version.cmake"
        DESTINATION "${package_folder}")
