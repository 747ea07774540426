cmake_minimum_required(VERSION 3.25...3.26)
project(kernrt VERSION 0.1.0 LANGUAGES CXX)

option(KERNRT_PYTHON "Build for the Python package: add its module and JAX's handler, and use pip's TVM-FFI" OFF)
option(KERNRT_STRICT "Fail on warnings and on spills in plain attention, and keep the kernels' line numbers" OFF)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "kernrt needs Linux, and this is ${CMAKE_SYSTEM_NAME}.")
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "kernrt needs GCC 12 or later, and ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}. "
                      "Name another in CXX, and for a GPU in CUDAHOSTCXX too.")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # so that the library loads without a driver

find_package(Threads REQUIRED)
if(KERNRT_PYTHON)
  cmake_minimum_required(VERSION 3.26)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
endif()

include(cmake/CudaArchitectures.cmake)
include(cmake/JobLimit.cmake)
include(cmake/Requirements.cmake)

kernrt_require(KERNRT_TVM_FFI_DIR apache-tvm-ffi tvm_ffi "" lib/libtvm_ffi.so)
add_library(tvm_ffi SHARED IMPORTED)
set_target_properties(tvm_ffi PROPERTIES
  IMPORTED_LOCATION "${KERNRT_TVM_FFI_DIR}/lib/libtvm_ffi.so"
  INTERFACE_INCLUDE_DIRECTORIES "${KERNRT_TVM_FFI_DIR}/include")

# What libkernrt.so and users' libraries both hold. The latter drop the sections that they do not use.
file(GLOB runtime_sources CONFIGURE_DEPENDS ffi/runtime/*.cc)
foreach(name attention_spec attention_inputs attention_run scales row_layout)
  list(APPEND runtime_sources "${PROJECT_SOURCE_DIR}/ffi/ops/${name}.cc")
endforeach()
add_library(kernrt_objects OBJECT ${runtime_sources})
target_compile_options(kernrt_objects PRIVATE -ffunction-sections -fdata-sections)

# A user's library with CUDA kernels brings device.cu, and the linker then leaves device_absent.cc alone.
add_library(kernrt_runtime STATIC $<TARGET_OBJECTS:kernrt_objects> ffi/user_library.cc kernels/common/device_absent.cc)
target_compile_definitions(kernrt_runtime PRIVATE KERNRT_USER_LIBRARY)

file(GLOB host_sources CONFIGURE_DEPENDS kernels/*/*.cc ffi/ops/*.cc)
list(REMOVE_ITEM host_sources ${runtime_sources})
add_library(kernrt SHARED ${host_sources} $<TARGET_OBJECTS:kernrt_objects> ffi/library.cc)
target_compile_definitions(kernrt PRIVATE KERNRT_VERSION="${PROJECT_VERSION}")
target_link_options(kernrt PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/ffi/exports.map" "LINKER:-z,defs")

foreach(target kernrt kernrt_objects kernrt_runtime)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-Wno-psabi;-fno-math-errno>")
  target_link_libraries(${target} PRIVATE tvm_ffi Threads::Threads)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON COMPILE_WARNING_AS_ERROR ${KERNRT_STRICT})
endforeach()

if(KERNRT_PYTHON)
  kernrt_require(KERNRT_XLA_DIR jaxlib jaxlib /include xla/ffi/api/c_api.h)
  target_sources(kernrt PRIVATE ffi/xla_handler.cc)
  set_source_files_properties(ffi/xla_handler.cc PROPERTIES COMPILE_OPTIONS "-isystem${KERNRT_XLA_DIR}")

  kernrt_require(nanobind_ROOT nanobind nanobind /cmake nanobind-config.cmake)
  find_package(nanobind CONFIG REQUIRED PATHS "${nanobind_ROOT}" NO_DEFAULT_PATH)
  nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS BACKEND_MODULE nanobind_backend
                      STABLE_ABI_VERSION 3.11 ffi/python_module.cc)
  target_link_libraries(_native PRIVATE tvm_ffi)
endif()

kernrt_find_cuda_archs(cuda_archs)
if(cuda_archs)
  # Machine code only: PTX would compile at first use, and PTX for sm_80 lacks the wait that launch() needs.
  list(TRANSFORM cuda_archs REPLACE "^90$" "90a")
  list(TRANSFORM cuda_archs APPEND "-real" OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
  kernrt_require_nvcc(nvcc 13)
  _kernrt_enable_cuda("${nvcc}")
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
    message(FATAL_ERROR "kernrt needs nvcc 13 or later, and ${nvcc} is ${CMAKE_CUDA_COMPILER_VERSION}. With no "
                        "CUDACXX and no CMAKE_CUDA_COMPILER, a fresh build finds or downloads one.")
  endif()

  file(GLOB cuda_sources CONFIGURE_DEPENDS kernels/*/*.cu)
  target_sources(kernrt PRIVATE ${cuda_sources})
  kernrt_require(KERNRT_CUTLASS_DIR nvidia-cutlass cutlass_library /source/include cutlass/cutlass.h)
  target_include_directories(kernrt SYSTEM PRIVATE "${KERNRT_CUTLASS_DIR}")
  file(GLOB hopper_gemm_sources kernels/gemm/hopper_*.cu)
  set_source_files_properties(${hopper_gemm_sources} PROPERTIES
    COMPILE_DEFINITIONS CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)
  list(TRANSFORM cuda_archs PREPEND "sm_" OUTPUT_VARIABLE arch_names)
  list(JOIN arch_names " " arch_names)
  target_compile_definitions(kernrt PRIVATE KERNRT_CUDA_ARCHS="${arch_names}")
  target_compile_definitions(kernrt_objects PRIVATE KERNRT_CUDA_ARCHS="${arch_names}")
  target_compile_options(kernrt PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
  # The target is older than enable_language(), so it has missed these.
  set_target_properties(kernrt PROPERTIES
    CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_COMPILER_LAUNCHER "${CMAKE_CUDA_COMPILER_LAUNCHER}")
  if(KERNRT_STRICT)
    target_compile_options(kernrt PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>")
    file(GLOB attention_sources kernels/attention/*.cu)
    list(FILTER attention_sources EXCLUDE REGEX "_(general|fp8)(_sm90)?.cu$")  # .ci/run bounds their few spills
    set_source_files_properties(${attention_sources} PROPERTIES
      COMPILE_OPTIONS "-Xptxas=--warn-on-spills,--warning-as-error")
  else()
    # The driver unpacks a file's kernels when the first of them is launched.
    target_compile_options(kernrt PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--compress-mode=size;-Xfatbin=-compress-all>")
  endif()
  kernrt_limit_jobs(kernrt 3072)
  message(STATUS "kernrt: CPU kernels, and CUDA kernels for ${arch_names}")
else()
  kernrt_limit_jobs(kernrt 1024)
  message(STATUS "kernrt: CPU kernels only")
endif()

include(cmake/Install.cmake)
