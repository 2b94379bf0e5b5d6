# Compiles all of cc/ but the Python module. Sets JAXKERN_OBJECTS and JAXKERN_ARCHITECTURES.

set(cc "${PROJECT_SOURCE_DIR}/cc")
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS "${cc}/*.cc")
file(GLOB_RECURSE hopper_sources CONFIGURE_DEPENDS "${cc}/*_sm90.cu")
file(GLOB_RECURSE portable_sources CONFIGURE_DEPENDS "${cc}/*.cu")
list(REMOVE_ITEM host_sources "${cc}/module.cc")
list(REMOVE_ITEM portable_sources ${hopper_sources})

function(add_kernels name architectures)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES
    CUDA_ARCHITECTURES "${architectures}"
    CUDA_COMPILER_LAUNCHER "sh;${CMAKE_CURRENT_SOURCE_DIR}/refuse_slow_code.sh")
  target_include_directories(${name} PRIVATE "${cc}")
  target_compile_options(${name} PRIVATE --expt-relaxed-constexpr --compress-mode=size)
endfunction()

add_library(handlers OBJECT ${host_sources})
target_include_directories(handlers PUBLIC "${cc}")
target_include_directories(handlers SYSTEM PUBLIC
  "${JAXKERN_XLA_INCLUDE_DIR}" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(handlers PRIVATE -Wall -Wextra)

add_kernels(hopper 90a-real ${hopper_sources})
set(objects handlers hopper)
set(architectures sm_90a)

if(portable_sources)
  add_kernels(portable "80-real;90-real;90-virtual" ${portable_sources})
  list(APPEND objects portable)
  set(architectures "sm_80 sm_90 sm_90a compute_90")
endif()

set(JAXKERN_OBJECTS ${objects} PARENT_SCOPE)
set(JAXKERN_ARCHITECTURES "${architectures}" PARENT_SCOPE)
