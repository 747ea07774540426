# cmake -S examples/cpp -B build/cpp -Dkernrt_DIR="$(python -m kernrt --cmake-dir)" && cmake --build build/cpp
cmake_minimum_required(VERSION 3.26)
set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build")
project(kernrt_generate LANGUAGES CXX)

find_package(kernrt REQUIRED)
find_package(CUDAToolkit QUIET)

add_executable(generate
  checkpoint.cc config.cc floats.cc json.cc llama.cc main.cc options.cc scheduler.cc tensor.cc weights.cc)
target_compile_features(generate PRIVATE cxx_std_17)
target_link_libraries(generate PRIVATE kernrt::kernrt)

# The program has no kernels of its own, and needs the runtime only to allocate and copy.
if(TARGET CUDA::cudart_static)
  set_source_files_properties(tensor.cc PROPERTIES COMPILE_DEFINITIONS WITH_CUDA)
  target_link_libraries(generate PRIVATE CUDA::cudart_static)
else()
  message(STATUS "No CUDA toolkit was found, so generate will run on the CPU alone")
endif()
