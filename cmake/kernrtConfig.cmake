# find_package(kernrt) gives the target kernrt::kernrt, and kernrt_add_op(target sources...).
if(CMAKE_VERSION VERSION_LESS 3.26)
  message(FATAL_ERROR "kernrt needs CMake 3.26 or later.")
endif()
cmake_policy(VERSION 3.26)

include("${CMAKE_CURRENT_LIST_DIR}/CudaArchitectures.cmake")

# Finds the folder, within a Python package, that holds `file`: beside kernrt, or else where Python would look.
function(_kernrt_find_in_package result package folder file)
  get_filename_component(site_packages "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../../.." ABSOLUTE)
  find_program(Python_EXECUTABLE NAMES python3 python NO_CACHE)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.util import find_spec; print(*find_spec('${package}').submodule_search_locations, sep=';')"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  list(PREPEND found "${site_packages}/${package}")
  list(TRANSFORM found APPEND "${folder}")
  find_path(${result} "${file}" PATHS ${found} NO_DEFAULT_PATH DOC "The folder that holds ${file}")
endfunction()

function(_kernrt_add_targets)
  get_filename_component(root "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../.." ABSOLUTE)
  _kernrt_find_in_package(KERNRT_CUTLASS_DIR cutlass_library /source/include cutlass/cutlass.h)
  _kernrt_find_in_package(KERNRT_TVM_FFI_DIR tvm_ffi "" lib/libtvm_ffi.so)
  if(NOT KERNRT_TVM_FFI_DIR)
    message(FATAL_ERROR "kernrt cannot find the Python package tvm_ffi. Set KERNRT_TVM_FFI_DIR to its folder.")
  endif()

  add_library(kernrt::tvm_ffi SHARED IMPORTED)
  set_target_properties(kernrt::tvm_ffi PROPERTIES
    IMPORTED_LOCATION "${KERNRT_TVM_FFI_DIR}/lib/libtvm_ffi.so"
    INTERFACE_INCLUDE_DIRECTORIES "${KERNRT_TVM_FFI_DIR}/include")
  # A program loads libtvm_ffi itself: libkernrt finds it only where both are in one site-packages.
  add_library(kernrt::kernrt SHARED IMPORTED)
  set_target_properties(kernrt::kernrt PROPERTIES
    IMPORTED_LOCATION "${root}/lib/libkernrt.so"
    INTERFACE_INCLUDE_DIRECTORIES "${root}/include"
    INTERFACE_LINK_LIBRARIES "-Wl,--push-state,--no-as-needed;kernrt::tvm_ffi;-Wl,--pop-state")
endfunction()

if(NOT TARGET kernrt::kernrt)
  _kernrt_add_targets()
endif()

# A shared library of ops, built as kernrt.jit builds one. With no GPU to build for, .cu files are plain C++.
# It is a macro because CUDA cannot be enabled within a function.
macro(kernrt_add_op target)
  _kernrt_choose_cuda(_kernrt_archs ${ARGN})
  if(_kernrt_archs)
    enable_language(CUDA)
  endif()
  _kernrt_add_library("${target}" "${_kernrt_archs}" ${ARGN})
endmacro()

function(_kernrt_choose_cuda result)
  set(archs "")
  list(FILTER ARGN INCLUDE REGEX "\\.cu$")
  if(ARGN)
    kernrt_find_cuda_archs(archs)
  endif()
  set(${result} "${archs}" PARENT_SCOPE)
  if(NOT archs OR CMAKE_CUDA_COMPILER_LOADED)
    return()
  endif()

  if(CMAKE_CUDA_COMPILER)
    set(nvcc "${CMAKE_CUDA_COMPILER}")
  elseif(DEFINED ENV{CUDACXX})
    set(nvcc "$ENV{CUDACXX}")
  else()
    _kernrt_find_in_package(KERNRT_PYPI_CUDA_DIR nvidia /cu13 bin/nvcc)
    find_program(_kernrt_nvcc nvcc HINTS "${KERNRT_PYPI_CUDA_DIR}" ENV CUDA_HOME PATHS /usr/local/cuda
                 PATH_SUFFIXES bin NO_CACHE)
    if(NOT _kernrt_nvcc)
      message(FATAL_ERROR "Building for a GPU needs nvcc, which `pip install 'kernrt[jit]'` brings. "
                          "KERNRT_CUDA_ARCHS=none builds for the CPU alone.")
    endif()
    set(nvcc "${_kernrt_nvcc}")
    set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "The CUDA compiler")
  endif()
  # PyPI's nvcc looks for its runtime in lib64, and has it in lib.
  get_filename_component(libraries "${nvcc}/../../lib" ABSOLUTE)
  if(EXISTS "${libraries}/libcudart_static.a")
    set(CMAKE_CUDA_FLAGS_INIT "${CMAKE_CUDA_FLAGS_INIT} -L\"${libraries}\"" PARENT_SCOPE)
    if(CMAKE_CUDA_FLAGS)
      set(CMAKE_CUDA_FLAGS "${CMAKE_CUDA_FLAGS} -L\"${libraries}\"" PARENT_SCOPE)
    endif()
  endif()
endfunction()

function(_kernrt_add_library target archs)
  get_filename_component(root "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../.." ABSOLUTE)
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES
    CXX_STANDARD 20 CXX_VISIBILITY_PRESET hidden CXX_SCAN_FOR_MODULES OFF
    CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
  target_include_directories(${target} SYSTEM PRIVATE "${root}/private")
  if(KERNRT_CUTLASS_DIR)
    target_include_directories(${target} SYSTEM PRIVATE "${KERNRT_CUTLASS_DIR}")
  endif()
  target_compile_definitions(${target} PRIVATE KERNRT_USER_LIBRARY)
  target_compile_options(${target} PRIVATE
    "$<$<CONFIG:>:-O3;-DNDEBUG>"
    "$<$<COMPILE_LANGUAGE:CXX>:-fno-math-errno;-Wno-psabi>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-fno-math-errno,-Wno-psabi>")
  target_link_libraries(${target} PRIVATE "${root}/lib/libkernrt_runtime.a" PUBLIC kernrt::kernrt)
  target_link_options(${target} PRIVATE
    "LINKER:--gc-sections,-z,defs,-Bsymbolic" "LINKER:--version-script=${root}/private/ffi/exports.map")

  if(archs)
    list(TRANSFORM archs PREPEND "sm_" OUTPUT_VARIABLE names)
    list(JOIN names " " names)
    list(TRANSFORM archs REPLACE "^90$" "90a")
    list(TRANSFORM archs APPEND "-real")
    set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${archs}")
    target_compile_definitions(${target} PRIVATE KERNRT_CUDA_ARCHS="${names}")
    target_sources(${target} PRIVATE "${root}/private/kernels/common/device.cu")
  else()
    list(FILTER ARGN INCLUDE REGEX "\\.cu$")
    if(ARGN)
      set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
    endif()
  endif()
endfunction()
