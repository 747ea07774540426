/* Tensors with null strides and a byte offset, on a GPU with WITH_CUDA and else on the CPU. */
#pragma once

#include <kernrt/kernrt.h>
#include <string.h>

#include "tests/native/expect.h"

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>

static const DLDevice device = {kDLCUDA, 0};

static void* allocate(size_t bytes) {
  void* memory = NULL;
  EXPECT(cudaMalloc(&memory, bytes) == cudaSuccess);
  return memory;
}

static void copy(void* to, const void* from, size_t bytes) {
  EXPECT(cudaMemcpy(to, from, bytes, cudaMemcpyDefault) == cudaSuccess);
}
#else
static const DLDevice device = {kDLCPU, 0};

static void* allocate(size_t bytes) { return malloc(bytes); }
static void copy(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }
#endif

enum { OFFSET = 32 };

static DLTensor tensor(DLDataType dtype, int32_t ndim, int64_t* shape, const void* values) {
  size_t bytes = dtype.bits / 8;
  for (int axis = 0; axis < ndim; ++axis) bytes *= shape[axis];
  const DLTensor made = {allocate(OFFSET + bytes), device, ndim, dtype, shape, NULL, OFFSET};
  copy((char*)made.data + OFFSET, values, bytes);
  return made;
}
