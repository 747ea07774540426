# The prefix is the Python package's own folder, or else one that others share, such as /usr/local.
if(KERNRT_PYTHON)
  set(private private)
  set(licenses licenses)
  install(TARGETS _native LIBRARY DESTINATION .)
  kernrt_install_license(jaxlib "${KERNRT_XLA_DIR}/.." ${licenses})
  kernrt_install_license(nanobind "${nanobind_ROOT}/.." ${licenses})

  # A copy of libtvm_ffi.so would be a second registry of functions, in a process that imports tvm_ffi.
  set_target_properties(kernrt PROPERTIES INSTALL_RPATH "$ORIGIN/../../tvm_ffi/lib")
  kernrt_read_tvm_ffi_version(tvm_ffi_version)
  file(CONFIGURE OUTPUT tvm_ffi_version.txt CONTENT "${tvm_ffi_version}\n")
  install(FILES "${PROJECT_BINARY_DIR}/tvm_ffi_version.txt" DESTINATION lib)
else()
  set(private share/kernrt/private)
  set(licenses share/kernrt/licenses)
  install(FILES LICENSE DESTINATION ${licenses}/kernrt)

  set_target_properties(kernrt PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(IMPORTED_RUNTIME_ARTIFACTS tvm_ffi LIBRARY DESTINATION lib)
  install(DIRECTORY "${KERNRT_TVM_FFI_DIR}/include/dlpack" "${KERNRT_TVM_FFI_DIR}/include/tvm" DESTINATION include)
  kernrt_install_license(apache_tvm_ffi "${KERNRT_TVM_FFI_DIR}" ${licenses})
endif()
if(cuda_archs)
  kernrt_install_license(nvidia_cutlass "${KERNRT_CUTLASS_DIR}/../.." ${licenses})
endif()

install(TARGETS kernrt kernrt_runtime LIBRARY DESTINATION lib ARCHIVE DESTINATION lib)
install(DIRECTORY ffi/include/ DESTINATION include)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(kernrtConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
file(CONFIGURE OUTPUT Layout.cmake CONTENT "set(in_python_package ${KERNRT_PYTHON})\nset(private_folder ${private})\n")
install(FILES cmake/kernrtConfig.cmake cmake/CudaArchitectures.cmake cmake/Nvcc.cmake cmake/PythonPackages.cmake
              "${PROJECT_BINARY_DIR}/kernrtConfigVersion.cmake" "${PROJECT_BINARY_DIR}/Layout.cmake"
        DESTINATION lib/cmake/kernrt)

# What users' ops and variants of attention are compiled from. None of it is public.
install(DIRECTORY kernels/common kernels/attention DESTINATION ${private}/kernels)
install(DIRECTORY kernels/mla DESTINATION ${private}/kernels FILES_MATCHING PATTERN "*.h")
install(FILES kernels/merge/params.h DESTINATION ${private}/kernels/merge)
install(DIRECTORY ffi/runtime ffi/ops DESTINATION ${private}/ffi FILES_MATCHING PATTERN "*.h")
install(FILES ffi/exports.map DESTINATION ${private}/ffi)
