# What building kernrt takes from PyPI. pip provides it for a wheel, and a plain build downloads what it lacks.
include("${CMAKE_CURRENT_LIST_DIR}/Nvcc.cmake")

set_property(GLOBAL PROPERTY _kernrt_packages "${PROJECT_BINARY_DIR}/packages")

# Downloads the packages whose names match, at the versions that pyproject.toml pins.
function(kernrt_download names other_remedy)
  file(READ "${PROJECT_SOURCE_DIR}/pyproject.toml" text)
  string(REGEX MATCHALL "(${names})==[0-9.]+" pins "${text}")
  list(REMOVE_DUPLICATES pins)
  list(JOIN pins " " shown)
  set(remedies "Run `pip install ${shown}`, or ${other_remedy}.")
  if(SKBUILD)
    message(FATAL_ERROR "This build lacks a requirement. ${remedies}")
  endif()

  message(STATUS "kernrt: downloading ${shown}")
  get_property(folder GLOBAL PROPERTY _kernrt_packages)
  find_program(Python_EXECUTABLE NAMES python3 python NO_CACHE)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -m pip install --quiet --no-deps --no-compile --upgrade --target "${folder}" ${pins}
    RESULT_VARIABLE status OUTPUT_VARIABLE printed ERROR_VARIABLE printed)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "`${Python_EXECUTABLE} -m pip` could not download a requirement. ${remedies}\n${printed}")
  endif()
endfunction()

# Sets `variable`, unless the user has, to the `folder` of a package that holds `file`.
function(kernrt_require variable distribution package folder file)
  _kernrt_find_folder(${variable} ${package} "${folder}" "${file}")
  if(NOT ${variable})
    kernrt_download(${distribution} "set ${variable} to the folder that holds ${file}")
    _kernrt_find_folder(${variable} ${package} "${folder}" "${file}")
  endif()
  set(${variable} "${${variable}}" PARENT_SCOPE)
endfunction()

function(kernrt_require_nvcc result oldest)
  _kernrt_find_nvcc(nvcc ${oldest})
  if(NOT nvcc)
    kernrt_download("nvidia-nvvm|nvidia-cuda-[a-z]+"
      "name an nvcc ${oldest} in CUDACXX, or set KERNRT_CUDA_ARCHS=none for the CPU kernels alone")
    _kernrt_find_nvcc(nvcc ${oldest})
  endif()
  set(${result} "${nvcc}" PARENT_SCOPE)
endfunction()

function(kernrt_read_tvm_ffi_version result)
  file(STRINGS "${KERNRT_TVM_FFI_DIR}/include/tvm/ffi/c_api.h" parts REGEX "^#define TVM_FFI_VERSION_")
  list(TRANSFORM parts REPLACE ".* " "")
  list(JOIN parts "." version)
  set(${result} "${version}" PARENT_SCOPE)
endfunction()

# The binaries hold code of the package in `folder`, so they travel with its licence.
function(kernrt_install_license distribution folder destination)
  get_filename_component(site_packages "${folder}/.." ABSOLUTE)
  file(GLOB files "${site_packages}/${distribution}-*.dist-info/licenses/*")
  install(FILES ${files} DESTINATION "${destination}/${distribution}")
endfunction()
