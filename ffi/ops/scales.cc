#include "ffi/ops/scales.h"

namespace kernrt::ffi {

void ScaleArgument::declare(Declaration& op, const char* name, const char* array_name) const {
  op.option(name, scalar, "real = stored * scale");
  op.input(array_name, array, "in place of the number: float32, one element or one for each head").optional();
}

HeadScale ScaleArgument::checked(const char* name, int64_t heads, Call& call) const {
  if (!array) {
    require(scalar >= 0 && scalar <= FLT_MAX, name, " is ", scalar, ", expected a finite number, 0 or more");
    return {.scalar = static_cast<float>(scalar)};
  }
  require(scalar == 1, name, " is ", scalar, " and ", array.name(), " is given, expected only one of them");
  array.expect_type(DType::kFloat32);
  require(array.numel() == 1 || (array.ndim() == 1 && array.size(0) == heads), array.name(), " has shape ",
          array.shape(), ", expected one element or one for each head, [", heads, "]");
  const int64_t stride = array.numel() == 1 ? 0 : array.stride(0);
  if (call.checks_values()) {
    const auto* values = static_cast<const float*>(call.on_host(array));
    for (int64_t head = 0; head < heads; ++head) {
      require(is_scale(values[head * stride]), array.name(), " holds ", values[head * stride], " for head ",
              head, ", expected a finite number, 0 or more");
    }
  }
  return {array.data<const float>(), stride};
}

}  // namespace kernrt::ffi
