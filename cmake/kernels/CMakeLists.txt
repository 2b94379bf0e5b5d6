# Compiles all of cc/ but the Python module. Sets JAXKERN_OBJECTS and JAXKERN_ARCHITECTURES.

set(cc "${PROJECT_SOURCE_DIR}/cc")
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS "${cc}/*.cc")
file(GLOB_RECURSE hopper_sources CONFIGURE_DEPENDS "${cc}/*_sm90.cu")
file(GLOB_RECURSE ampere_sources CONFIGURE_DEPENDS "${cc}/*_sm80.cu")
file(GLOB_RECURSE adaptive_sources CONFIGURE_DEPENDS "${cc}/*.cu")
list(REMOVE_ITEM host_sources "${cc}/module.cc")
list(REMOVE_ITEM adaptive_sources ${hopper_sources} ${ampere_sources})

function(add_kernels name architectures spilled_bytes)
  set(guard "${CMAKE_CURRENT_SOURCE_DIR}/refuse_slow_code.sh")
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES
    CUDA_ARCHITECTURES "${architectures}"
    CUDA_COMPILER_LAUNCHER "sh;${guard};${CMAKE_CUDA_COMPILER_VERSION};${spilled_bytes}")
  target_include_directories(${name} PRIVATE "${cc}")
  target_compile_options(${name} PRIVATE --expt-relaxed-constexpr --compress-mode=size
    "--pre-include=${cc}/common/module_anchor.cuh")
  foreach(source ${ARGN})
    file(RELATIVE_PATH path "${cc}" "${source}")
    string(REGEX MATCH "^[^/]+" family "${path}")
    set_property(SOURCE "${source}" PROPERTY COMPILE_DEFINITIONS JAXKERN_FAMILY="${family}")
  endforeach()
endfunction()

add_library(handlers OBJECT ${host_sources})
target_include_directories(handlers PUBLIC "${cc}")
target_include_directories(handlers SYSTEM PUBLIC
  "${JAXKERN_XLA_INCLUDE_DIR}" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(handlers PRIVATE -Wall -Wextra -Wno-missing-field-initializers)

add_kernels(hopper 90a-real 0 ${hopper_sources})
# These use Hopper's features where they find them. The older PTX serves sm_87.
add_kernels(adaptive "80;90" 0 ${adaptive_sources})
# These are the same everywhere, so one PTX serves all, which saves a third of their build.
# Several fill the register file on purpose, and whether a few words then spill changes with the
# target and with nvcc's version.
add_kernels(ampere OFF 64 ${ampere_sources})
target_compile_options(ampere PRIVATE --gpu-architecture=compute_80 --gpu-code=sm_80,sm_90,compute_80)

set(JAXKERN_OBJECTS handlers hopper adaptive ampere PARENT_SCOPE)
set(JAXKERN_ARCHITECTURES "sm_80 sm_90 sm_90a compute_80 compute_90" PARENT_SCOPE)
