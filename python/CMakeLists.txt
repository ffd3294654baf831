find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS binding/*.cpp "${PROJECT_SOURCE_DIR}/src/ops/*/binding.cpp")
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
target_include_directories(_core PRIVATE .)  # and not src/: it uses the public API alone
target_link_libraries(_core PRIVATE samebits)
# The library's functions then call each other directly, and the extension exports none of them.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _core LIBRARY DESTINATION samebits COMPONENT python EXCLUDE_FROM_ALL)
