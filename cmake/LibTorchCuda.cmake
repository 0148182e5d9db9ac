# Defines preshape::torch_cuda if LibTorch is a CUDA build and the CUDA Toolkit and NCCL are found.
# Include LibTorch.cmake first.
if(TARGET preshape::torch_cuda OR NOT EXISTS "${PRESHAPE_TORCH_LIB}/libtorch_cuda.so")
  return()
endif()

find_package(CUDAToolkit QUIET)
# PyTorch's own NCCL comes first: its version decides the layout of ProcessGroupNCCL's options.
set(preshape_nccl_hints "${PRESHAPE_TORCH_LIB}/../../nvidia/nccl" "${PRESHAPE_TORCH_LIB}/.."
                        ${NCCL_ROOT} $ENV{NCCL_ROOT} ${CUDAToolkit_LIBRARY_ROOT})
find_path(PRESHAPE_NCCL_INCLUDE nccl.h HINTS ${preshape_nccl_hints} PATH_SUFFIXES include)
find_library(PRESHAPE_NCCL_LIBRARY NAMES nccl libnccl.so.2 NAMES_PER_DIR
             HINTS ${preshape_nccl_hints} PATH_SUFFIXES lib)
if(NOT (CUDAToolkit_FOUND AND PRESHAPE_NCCL_INCLUDE AND PRESHAPE_NCCL_LIBRARY))
  return()
endif()

add_library(preshape::torch_cuda INTERFACE IMPORTED)
target_include_directories(preshape::torch_cuda INTERFACE "${PRESHAPE_NCCL_INCLUDE}")
target_compile_definitions(preshape::torch_cuda INTERFACE USE_C10D_NCCL)
target_link_libraries(preshape::torch_cuda INTERFACE
  "${PRESHAPE_TORCH_LIB}/libtorch_cuda.so" "${PRESHAPE_TORCH_LIB}/libc10_cuda.so" preshape::torch
  "${PRESHAPE_NCCL_LIBRARY}" CUDA::cudart ${CMAKE_DL_LIBS})
