cmake_minimum_required(VERSION 3.26...4.1)
project(jaxkern LANGUAGES CXX)

find_package(Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
include(cmake/toolchain.cmake)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

# Each new build environment empties the top-level CMakeFiles. Objects in a subdirectory survive,
# so everything that does not depend on Python is compiled there.
add_subdirectory(cmake/kernels kernels)

nanobind_add_module(_kernels STABLE_ABI NB_SUPPRESS_WARNINGS cc/module.cc)
target_compile_definitions(_kernels PRIVATE JAXKERN_ARCHITECTURES="${JAXKERN_ARCHITECTURES}")
target_link_libraries(_kernels PRIVATE ${JAXKERN_OBJECTS})
# JAX's plugin loads a CUDA runtime of its own: ours must not export symbols to it.
target_link_options(_kernels PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _kernels LIBRARY DESTINATION jaxkern)
