cmake_minimum_required(VERSION 3.26)
project(kernrt VERSION 0.1.0 LANGUAGES CXX)

option(KERNRT_STRICT "Fail on warnings, and on spills in plain attention (none on sm_80 and sm_90a)" OFF)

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
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)

# Finds a package without importing it: importing tvm_ffi would import PyTorch.
function(kernrt_locate_python_package package result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.util import find_spec; print(find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT folder)
    message(FATAL_ERROR "${Python_EXECUTABLE} lacks ${package}. Install the build requirements in pyproject.toml.")
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

kernrt_locate_python_package(tvm_ffi tvm_ffi_folder)
kernrt_locate_python_package(jaxlib jaxlib_folder)
kernrt_locate_python_package(nanobind nanobind_folder)

add_library(tvm_ffi SHARED IMPORTED)
set_target_properties(tvm_ffi PROPERTIES
  IMPORTED_LOCATION "${tvm_ffi_folder}/lib/libtvm_ffi.so"
  INTERFACE_INCLUDE_DIRECTORIES "${tvm_ffi_folder}/include")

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
add_library(kernrt SHARED ${host_sources} $<TARGET_OBJECTS:kernrt_objects> ffi/library.cc ffi/xla_handler.cc)
set_source_files_properties(ffi/xla_handler.cc PROPERTIES COMPILE_OPTIONS "-isystem${jaxlib_folder}/include")
target_compile_definitions(kernrt PRIVATE KERNRT_VERSION="${PROJECT_VERSION}")
target_link_options(kernrt PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/ffi/exports.map" "LINKER:-z,defs")
set_target_properties(kernrt PROPERTIES INSTALL_RPATH "$ORIGIN/../../tvm_ffi/lib")

foreach(target kernrt kernrt_objects kernrt_runtime)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-Wno-psabi;-fno-math-errno>")
  target_link_libraries(${target} PRIVATE tvm_ffi Threads::Threads)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON COMPILE_WARNING_AS_ERROR ${KERNRT_STRICT})
endforeach()

include(cmake/CudaArchitectures.cmake)
kernrt_find_cuda_archs(cuda_archs)
if(cuda_archs)
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    find_program(nvcc nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
    if(NOT nvcc)
      message(FATAL_ERROR "Building for sm_${cuda_archs} needs nvcc. Put the CUDA toolkit's bin folder on the PATH, "
                          "or set KERNRT_CUDA_ARCHS=none for the CPU kernels alone.")
    endif()
    set(CMAKE_CUDA_COMPILER "${nvcc}")
  endif()
  # Machine code only: PTX would compile at first use, and PTX for sm_80 lacks the wait that launch() needs.
  list(TRANSFORM cuda_archs REPLACE "^90$" "90a")
  list(TRANSFORM cuda_archs APPEND "-real" OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
  enable_language(CUDA)

  file(GLOB cuda_sources CONFIGURE_DEPENDS kernels/*/*.cu)
  target_sources(kernrt PRIVATE ${cuda_sources})
  kernrt_locate_python_package(cutlass_library cutlass_folder)
  target_include_directories(kernrt SYSTEM PRIVATE "${cutlass_folder}/source/include")
  file(GLOB hopper_gemm_sources kernels/gemm/hopper_*.cu)
  set_source_files_properties(${hopper_gemm_sources} PROPERTIES
    COMPILE_DEFINITIONS CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)
  list(TRANSFORM cuda_archs PREPEND "sm_" OUTPUT_VARIABLE arch_names)
  list(JOIN arch_names " " arch_names)
  target_compile_definitions(kernrt PRIVATE KERNRT_CUDA_ARCHS="${arch_names}")
  target_compile_definitions(kernrt_objects PRIVATE KERNRT_CUDA_ARCHS="${arch_names}")
  target_compile_options(kernrt PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-lineinfo>")
  # The target is older than enable_language(), so it has missed these.
  set_target_properties(kernrt PROPERTIES
    CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_COMPILER_LAUNCHER "${CMAKE_CUDA_COMPILER_LAUNCHER}")
  if(KERNRT_STRICT)
    file(GLOB attention_sources kernels/attention/*.cu)
    list(FILTER attention_sources EXCLUDE REGEX "_(general|fp8)(_sm90)?.cu$")  # .ci/run bounds their few spills
    set_source_files_properties(${attention_sources} PROPERTIES
      COMPILE_OPTIONS "-Xptxas=--warn-on-spills,--warning-as-error")
  endif()
  message(STATUS "kernrt: CPU kernels, and CUDA kernels for ${arch_names}")
else()
  message(STATUS "kernrt: CPU kernels only")
endif()

find_package(nanobind CONFIG REQUIRED PATHS "${nanobind_folder}/cmake" NO_DEFAULT_PATH)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS BACKEND_MODULE nanobind_backend
                    STABLE_ABI_VERSION 3.11 ffi/python_module.cc)
target_link_libraries(_native PRIVATE tvm_ffi)

install(TARGETS kernrt kernrt_runtime LIBRARY DESTINATION lib ARCHIVE DESTINATION lib)
install(TARGETS _native LIBRARY DESTINATION .)
install(DIRECTORY ffi/include/ DESTINATION include)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(kernrtConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/kernrtConfig.cmake cmake/CudaArchitectures.cmake "${PROJECT_BINARY_DIR}/kernrtConfigVersion.cmake"
        DESTINATION lib/cmake/kernrt)

# What users' ops and variants of attention are compiled from. None of it is public.
install(DIRECTORY kernels/common kernels/attention DESTINATION private/kernels)
install(DIRECTORY kernels/mla DESTINATION private/kernels FILES_MATCHING PATTERN "*.h")
install(FILES kernels/merge/params.h DESTINATION private/kernels/merge)
install(DIRECTORY ffi/runtime ffi/ops DESTINATION private/ffi FILES_MATCHING PATTERN "*.h")
install(FILES ffi/exports.map DESTINATION private/ffi)
