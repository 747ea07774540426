# TVM-FFI, CUTLASS and nvcc come as Python packages. They are only located: importing tvm_ffi would import PyTorch.

# Sets `result` to the `folder` of a package if it holds `file`, and else to "". The folder in the global property
# _kernrt_packages comes before those where Python would look. Nothing is cached, since pip's build folders vanish.
function(_kernrt_find_in_package result package folder file)
  find_program(Python_EXECUTABLE NAMES python3 python NO_CACHE)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.util import find_spec; print(*find_spec('${package}').submodule_search_locations, sep=';')"
    OUTPUT_VARIABLE known OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  get_property(first GLOBAL PROPERTY _kernrt_packages)
  foreach(root "${first}/${package}" ${known})
    if(EXISTS "${root}${folder}/${file}")
      set(${result} "${root}${folder}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
  set(${result} "" PARENT_SCOPE)
endfunction()

# The same, unless the user has set `variable`.
function(_kernrt_find_folder variable package folder file)
  if(NOT ${variable})
    _kernrt_find_in_package(found ${package} "${folder}" "${file}")
    set(${variable} "${found}" PARENT_SCOPE)
  elseif(NOT IS_ABSOLUTE "${${variable}}" OR NOT EXISTS "${${variable}}/${file}")
    message(FATAL_ERROR "${variable} is '${${variable}}'. Expected the absolute path of a folder that holds ${file}.")
  endif()
endfunction()
