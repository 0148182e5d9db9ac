# Defines preshape::torch from pip's or conda's PyTorch, or from a LibTorch download.
# find_package(Torch) is avoided: with a CUDA build it demands the CUDA Toolkit even for CPU code.
set(PRESHAPE_TORCH_ROOT "${PRESHAPE_TORCH_ROOT}" CACHE PATH
    "The folder that holds LibTorch's include/ and lib/")
if(NOT PRESHAPE_TORCH_ROOT)
  find_package(Python COMPONENTS Interpreter QUIET)
  if(Python_FOUND)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE PRESHAPE_TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
endif()

find_library(PRESHAPE_TORCH_CPU torch_cpu HINTS "${PRESHAPE_TORCH_ROOT}/lib" NO_CACHE)
if(NOT PRESHAPE_TORCH_CPU)
  message(FATAL_ERROR "LibTorch was not found. Install PyTorch, or set PRESHAPE_TORCH_ROOT.")
endif()
get_filename_component(PRESHAPE_TORCH_LIB "${PRESHAPE_TORCH_CPU}" DIRECTORY)
get_filename_component(PRESHAPE_TORCH_INCLUDE "${PRESHAPE_TORCH_LIB}/../include" ABSOLUTE)
file(STRINGS "${PRESHAPE_TORCH_INCLUDE}/torch/headeronly/version.h" PRESHAPE_TORCH_VERSION
     REGEX "define TORCH_VERSION_M(AJ|IN)OR")
string(REGEX MATCHALL "[0-9]+" PRESHAPE_TORCH_VERSION "${PRESHAPE_TORCH_VERSION}")
list(JOIN PRESHAPE_TORCH_VERSION . PRESHAPE_TORCH_VERSION)

if(TARGET preshape::torch)
  return()
endif()
add_library(preshape::torch INTERFACE IMPORTED)
target_include_directories(preshape::torch INTERFACE
  "${PRESHAPE_TORCH_INCLUDE}" "${PRESHAPE_TORCH_INCLUDE}/torch/csrc/api/include")
target_link_libraries(preshape::torch INTERFACE
  "${PRESHAPE_TORCH_CPU}" "${PRESHAPE_TORCH_LIB}/libc10.so")
