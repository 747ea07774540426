#include <cstring>

#include "kernels/common/thread_pool.h"
#include "kernels/moe/steps.h"

namespace kernrt::moe {
namespace {

// Of e4m3 rows, from `first_row` on.
quantize::Target target_of(const SortedRows& rows, int32_t first_row) {
  return {.format = quantize::Format::kE4M3,
          .scaling = quantize::Scaling::kPerGroup,
          .range = rows.range,
          .group_size = gemm::kBlock,
          .scale_stride = 1,
          .out = {rows.at(first_row), rows.pitch},
          .scales = {reinterpret_cast<char*>(rows.scales_at(first_row)), int64_t{4} * rows.groups}};
}

void scatter(const LayerParams& params, const Steps& steps) {
  const SortParams sort = steps.sort();
  const int64_t bytes = size_of(params.dtype);
  parallel_for(steps.rows(), grain_for_rows_of(params.hidden), [&](int64_t begin, int64_t end) {
    for (auto number = static_cast<int32_t>(begin); number < end; ++number) {
      const int32_t row = sort.positions[number];
      if (row < 0) continue;
      char* x = static_cast<char*>(const_cast<void*>(params.x)) +
                sort.top_k.quotient(number) * params.x_stride * bytes;
      if (steps.is_quantised()) {
        quantize::run_cpu(
            quantize::Params<Rows>{{1, params.hidden, params.dtype}, {x}, target_of(steps.inputs, row)});
      } else {
        std::memcpy(steps.inputs.at(row), x, params.hidden * bytes);
      }
    }
  });
}

void multiply(gemm::Params product, int32_t rows) {
  product.tokens = rows;
  gemm::run_cpu(product);
}

}  // namespace

void run_cpu(const LayerParams& params) {
  const Steps steps(params);
  run_cpu(steps.sort());
  const int32_t rows = *steps.used_rows();
  scatter(params, steps);
  multiply(steps.gate_up(), rows);
  const RowShape shape{rows, params.intermediate, params.dtype};
  if (steps.is_quantised()) {
    quantize::run_cpu(
        quantize::Params<activation::GateInput>{shape, steps.gate(), target_of(steps.hidden, 0)});
  } else {
    activation::run_cpu({shape, steps.gate(), steps.hidden.as_rows()});
  }
  multiply(steps.down(), rows);
  run_cpu(steps.combine());
}

}  // namespace kernrt::moe
