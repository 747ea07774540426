// Whether strided views share memory. tensor.h declares the same for two of them, since users' ops have it.
#pragma once

#include "ffi/runtime/tensor.h"

namespace kernrt::ffi {

// True only if two of its elements lie in one place.
bool certainly_overlaps_itself(const Tensor& tensor);

}  // namespace kernrt::ffi
