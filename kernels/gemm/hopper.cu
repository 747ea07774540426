// Describes the operands to Hopper's copy engine, anew for each call, and launches.
#include "kernels/gemm/hopper.cuh"

namespace kernrt::gemm {
namespace {

bool map_operand(CUtensorMap& map, const Operand& operand, int64_t matrices, int64_t rows, int64_t depth,
                 int box_rows, int row_bytes, bool fetches_256_bytes) {
  const int bytes = ceil_div(bits_of(operand.element), 8);
  if (operand.element == Element::kInt4) depth /= 2;
  const int box_depth = row_bytes / bytes;
  const hopper::MapAxis matrix{operand.matrix_bytes ? matrices : 1, operand.matrix_bytes / bytes, 1};
  const hopper::MapFormat format{
      .element_bytes = bytes, .swizzle_bytes = row_bytes, .fetches_256_bytes = fetches_256_bytes};
  if (operand.transposed) {
    return hopper::encode_map(map, operand.data,
                              {{rows, 1, box_rows}, {depth, operand.line_bytes / bytes, box_depth}, matrix},
                              format);
  }
  return hopper::encode_map(map, operand.data,
                            {{depth, 1, box_depth}, {rows, operand.line_bytes / bytes, box_rows}, matrix},
                            format);
}

bool map_gated_weight(CUtensorMap& map, const Params& params, const HopperConfig& config, bool interleaved,
                      int box_rows) {
  const Operand& weight = params.weight;
  const int bytes = bits_of(weight.element) / 8, run = gate_run(config.shape.method);
  auto stride_of = [&](int32_t columns) {
    return gated_row(columns, run, params.columns, interleaved) * (weight.line_bytes / bytes);
  };
  return hopper::encode_map(map, weight.data,
                            {{params.depth, 1, kLineBytes / bytes},
                             {run, stride_of(1), run},
                             {2, stride_of(run), lesser(2, box_rows / run)},
                             {params.columns / (2 * run), stride_of(2 * run), ceil_div(box_rows, 2 * run)},
                             {weight.matrix_bytes ? params.matrices : 1, weight.matrix_bytes / bytes, 1}},
                            {.element_bytes = bytes, .fetches_256_bytes = config.fetches_256_bytes});
}

bool map_out(CUtensorMap& map, const Params& params, const Staging& staging) {
  return hopper::encode_map(map, params.out.data,
                            {{params.columns / staging.columns_per_word, 1, staging.line_bytes / 2},
                             {params.tokens, params.out.token_stride, kStoredTokens},
                             {params.batches, params.out.batch_stride, 1}},
                            {.swizzle_bytes = staging.line_bytes});
}

}  // namespace

bool run_hopper(const Params& params, const HopperConfig& config, const Stream& stream, const Gate& gate) {
  Arguments arguments{.params = params,
                      .config = config,
                      .gate = gate,
                      .gate_range = quantize::range_of(quantize::Format::kE4M3)};
  TensorMaps& maps = arguments.maps;
  const int32_t matrices = params.indptr ? params.matrices : params.batches;
  auto map_x = [&](CUtensorMap& map, int32_t rows) {
    return rows == 0 || map_operand(map, params.x, params.batches, params.tokens, params.depth, rows,
                                    kLineBytes, config.fetches_256_bytes);
  };
  auto map_weight = [&](CUtensorMap& map, int32_t rows) {
    if (rows > 0 && config.gated) return map_gated_weight(map, params, config, gate.input.interleaved, rows);
    return rows == 0 || map_operand(map, params.weight, matrices, params.columns, params.depth, rows,
                                    config.shape.weight_row_bytes(), config.fetches_256_bytes);
  };
  if (!map_x(maps.x, config.token_box) || !map_x(maps.x_tail, config.token_tail) ||
      !map_weight(maps.weight, config.weight_box) || !map_weight(maps.weight_tail, config.weight_tail) ||
      (config.staged_chunks && !map_out(maps.out, params, staging_of(config.shape.method, config.gated)))) {
    return false;
  }
  if (config.gated) {
    launch_gated(arguments, stream);
    return true;
  }
  switch (params.weight.element) {
    case Element::kFloat16: launch_float16(arguments, stream); break;
    case Element::kBFloat16: launch_bfloat16(arguments, stream); break;
    case Element::kInt4: launch_int4(arguments, stream); break;
    default: launch_8bit(arguments, stream);
  }
  return true;
}

}  // namespace kernrt::gemm
