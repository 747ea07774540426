# Lets every build of kernrt in CI share one compilation, wherever pip puts the source and its requirements.
# ccache needs the same flags and the same relative paths, so the build folder must lie two below the source.
get_filename_component(venv "${CMAKE_CURRENT_LIST_DIR}/../.venv" ABSOLUTE)
if(NOT EXISTS "${PROJECT_SOURCE_DIR}/.venv")
  file(CREATE_LINK "${venv}" "${PROJECT_SOURCE_DIR}/.venv" SYMBOLIC)
endif()

set(packages "${PROJECT_SOURCE_DIR}/.venv/lib/python3.*/site-packages")
file(GLOB KERNRT_TVM_FFI_DIR "${packages}/tvm_ffi")

set(KERNRT_STRICT ON)
set(CMAKE_CXX_COMPILER_LAUNCHER env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" CCACHE_NOHASHDIR=1 ccache)
