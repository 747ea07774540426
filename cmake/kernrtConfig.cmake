# find_package(kernrt) gives the target kernrt::kernrt, and kernrt_add_op(target sources...).
if(CMAKE_VERSION VERSION_LESS 3.25)
  message(FATAL_ERROR "kernrt needs CMake 3.25 or later.")
endif()
cmake_policy(VERSION 3.25...3.26)

include("${CMAKE_CURRENT_LIST_DIR}/CudaArchitectures.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/Nvcc.cmake")

function(_kernrt_add_targets)
  get_filename_component(root "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../.." ABSOLUTE)
  include("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/Layout.cmake")
  if(in_python_package)
    get_filename_component(site_packages "${root}" DIRECTORY)
    set_property(GLOBAL PROPERTY _kernrt_packages "${site_packages}")
  elseif(NOT KERNRT_TVM_FFI_DIR)
    set(KERNRT_TVM_FFI_DIR "${root}")
  endif()
  _kernrt_find_folder(KERNRT_TVM_FFI_DIR tvm_ffi "" lib/libtvm_ffi.so)
  if(NOT KERNRT_TVM_FFI_DIR)
    message(FATAL_ERROR "kernrt cannot find the Python package tvm_ffi. Set KERNRT_TVM_FFI_DIR to its folder.")
  endif()

  add_library(kernrt::tvm_ffi SHARED IMPORTED)
  set_target_properties(kernrt::tvm_ffi PROPERTIES
    IMPORTED_LOCATION "${KERNRT_TVM_FFI_DIR}/lib/libtvm_ffi.so"
    INTERFACE_INCLUDE_DIRECTORIES "${KERNRT_TVM_FFI_DIR}/include")
  # A program loads libtvm_ffi itself: libkernrt finds it only where both were installed together.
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
  if(_kernrt_archs AND NOT CMAKE_CUDA_COMPILER_LOADED)
    _kernrt_find_nvcc(_kernrt_nvcc 12)
    if(NOT _kernrt_nvcc)
      message(FATAL_ERROR "Building for a GPU needs nvcc, which `pip install 'kernrt[jit]'` brings. "
                          "KERNRT_CUDA_ARCHS=none builds for the CPU alone.")
    endif()
    _kernrt_enable_cuda("${_kernrt_nvcc}")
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
endfunction()

function(_kernrt_add_library target archs)
  get_filename_component(root "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../.." ABSOLUTE)
  include("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/Layout.cmake")
  set(private "${root}/${private_folder}")
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES
    CXX_STANDARD 20 CXX_VISIBILITY_PRESET hidden CXX_SCAN_FOR_MODULES OFF
    CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
  target_include_directories(${target} SYSTEM PRIVATE "${private}")
  _kernrt_find_folder(KERNRT_CUTLASS_DIR cutlass_library /source/include cutlass/cutlass.h)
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
    "LINKER:--gc-sections,-z,defs,-Bsymbolic" "LINKER:--version-script=${private}/ffi/exports.map")

  if(archs)
    list(TRANSFORM archs PREPEND "sm_" OUTPUT_VARIABLE names)
    list(JOIN names " " names)
    list(TRANSFORM archs REPLACE "^90$" "90a")
    list(TRANSFORM archs APPEND "-real")
    set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${archs}")
    target_compile_definitions(${target} PRIVATE KERNRT_CUDA_ARCHS="${names}")
    target_sources(${target} PRIVATE "${private}/kernels/common/device.cu")
  else()
    list(FILTER ARGN INCLUDE REGEX "\\.cu$")
    if(ARGN)
      set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
    endif()
  endif()
endfunction()
