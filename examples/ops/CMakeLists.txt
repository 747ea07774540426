# cmake -S examples/ops -B build/ops -Dkernrt_DIR="$(python -m kernrt --cmake-dir)" && cmake --build build/ops
cmake_minimum_required(VERSION 3.26)
project(kernrt_example_ops LANGUAGES C CXX)

find_package(kernrt REQUIRED)

kernrt_add_op(leaky_relu leaky_relu.cu)
kernrt_add_op(linear_gelu linear_gelu.cu)

find_package(Python REQUIRED COMPONENTS Interpreter)
add_custom_command(
  OUTPUT leaky_relu.h
  COMMAND Python::Interpreter -m kernrt --header $<TARGET_FILE:leaky_relu> > leaky_relu.h
  DEPENDS leaky_relu
  VERBATIM)
add_executable(call_from_c call_from_c.c leaky_relu.h)
target_include_directories(call_from_c PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(call_from_c PRIVATE leaky_relu)
