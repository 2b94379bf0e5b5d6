# Loads nanobind, enables CUDA, and copies XLA's FFI headers to JAXKERN_XLA_INCLUDE_DIR.

# Evaluates `expression` on the metadata of an installed Python package; empty if it is missing.
function(query_package result package expression)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.metadata as m; print(m.distribution('${package}').${expression})"
    OUTPUT_VARIABLE output OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${output}" PARENT_SCOPE)
endfunction()

# pip installs it apart from scikit-build-core, where CMake does not look by itself.
query_package(nanobind_DIR nanobind "locate_file('nanobind/cmake')")
find_package(nanobind CONFIG REQUIRED)

find_program(nvcc_on_path nvcc NO_CACHE NO_DEFAULT_PATH PATHS ENV PATH)
if(NOT nvcc_on_path AND NOT DEFINED ENV{CUDACXX})
  query_package(toolkit nvidia-cuda-nvcc "locate_file('nvidia/cu13')")
  if(NOT toolkit)
    message(FATAL_ERROR "Found no nvcc. Put it on PATH, build with isolation so that it is "
      "downloaded, or set JAXKERN_CUDA=OFF to install the reference alone.")
  endif()
  set(CMAKE_CUDA_COMPILER "${toolkit}/bin/nvcc")
  # nvcc looks in lib64, and these packages install to lib.
  string(APPEND CMAKE_CUDA_FLAGS " -L\"${toolkit}/lib\"")
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "The kernels need nvcc 12.8 or later, but ${CMAKE_CUDA_COMPILER} is "
    "${CMAKE_CUDA_COMPILER_VERSION}. Take it off PATH, and the build downloads a newer one.")
endif()

file(READ "${PROJECT_SOURCE_DIR}/pyproject.toml" pyproject)
string(REGEX MATCH "jaxlib==[0-9.]+" oldest_jaxlib "${pyproject}")
query_package(jaxlib_version jaxlib version)
if(NOT "jaxlib==${jaxlib_version}" STREQUAL oldest_jaxlib)
  message(FATAL_ERROR "The build needs the headers of ${oldest_jaxlib}, since newer ones break an "
    "older jax, but found jaxlib '${jaxlib_version}'. Build with isolation, or install that one.")
endif()

# An isolated environment has a new path every time, which would recompile every handler.
set(JAXKERN_XLA_INCLUDE_DIR "${PROJECT_BINARY_DIR}/include")
query_package(ffi_headers jaxlib "locate_file('jaxlib/include/xla/ffi/api')")
file(MAKE_DIRECTORY "${JAXKERN_XLA_INCLUDE_DIR}/xla/ffi/api")
foreach(header api.h c_api.h ffi.h)
  file(COPY_FILE "${ffi_headers}/${header}" "${JAXKERN_XLA_INCLUDE_DIR}/xla/ffi/api/${header}"
    ONLY_IF_DIFFERENT)
endforeach()
