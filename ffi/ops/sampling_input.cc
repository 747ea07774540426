#include "ffi/ops/sampling_input.h"

#include "ffi/ops/row_layout.h"
#include "kernels/common/cpu_rows.h"

namespace kernrt::ffi {
namespace {

// The leading axes of `like` are those of the results.
struct Results {
  const Tensor& like;
  int row_axes;
  int32_t count;

  template <class Scalar>
  void check(const char* name, Scalar scalar, Scalar unset, const Tensor& array) const {
    if (!array) return;
    require(scalar == unset, name, " is ", scalar, " and ", array.name(),
            " is given, expected only one of them");
    require(array.numel() == 1 || has_leading_axes_of(array, 0, like, row_axes), array.name(), " has shape ",
            array.shape(), ", expected one element or one a row, ",
            Dims{like.shape().values, like.ndim() - row_axes});
  }
};

sampling::FloatOption checked_option(Call& call, const Results& results, const char* name, double scalar,
                                     double unset, const Tensor& array, float most) {
  results.check(name, scalar, unset, array);
  require(scalar >= 0 && static_cast<float>(scalar) <= most, name, " is ", scalar, ", expected 0 to ", most);
  const sampling::FloatOption option{static_cast<float>(scalar), array ? array.float_type() : DType::kFloat32,
                                     rows_of(array, 0)};
  if (!array || !call.checks_values()) return option;
  const Rows on_host = rows_on_host(call, array, option.array);
  for (int32_t row = 0; row < results.count; ++row) {
    const float value = read_float(on_host.at<void>(row), 0, option.dtype);
    require(value >= 0 && value <= most, array.name(), " holds ", value, " for row ", row, ", expected 0 to ",
            most);
  }
  return option;
}

void check_indices(Call& call, const Tensor& indices, const sampling::Input& input) {
  const IntegerRows on_host{rows_on_host(call, indices, input.indices.rows), input.indices.type};
  for (int32_t row = 0; row < input.shape.rows; ++row) {
    require(on_host[row] >= -1 && on_host[row] < input.source_rows, "indices holds ", on_host[row],
            " for row ", row, ", expected -1 or a row below ", input.source_rows);
  }
}

}  // namespace

void FilterArguments::declare_temperature(Declaration& op) const {
  op.option("temperature", temperature, "0 leaves only the greatest");
  op.input("temperatures", temperatures,
           "in place of temperature: one element or one a row, of any float dtype")
      .optional();
}

void FilterArguments::declare_filters(Declaration& op) const {
  op.option("top_k", top_k, "how many tokens stay, or 0 or less for all");
  op.input("top_ks", top_ks, "in place of top_k: one element or one a row, int32 or int64").optional();
  op.option("top_p", top_p, "a token stays if those ahead of it have less than this share");
  op.input("top_ps", top_ps, "in place of top_p: one element or one a row, of any float dtype").optional();
  op.option("min_p", min_p, "a token stays if it has at least this share of the greatest probability");
  op.input("min_ps", min_ps, "in place of min_p: one element or one a row, of any float dtype").optional();
  op.option("joint", joint, "top_p is a share of the whole row, and not of what top_k leaves");
}

sampling::Input checked_input(Call& call, const Tensor& values, bool of_probs, const FilterArguments& options,
                              const Tensor& indices) {
  const DType dtype = values.float_type();
  values.expect_dense_rows();
  require(values.size(-1) <= sampling::kMaxVocabulary, values.name(), " has shape ", values.shape(),
          ", expected a vocabulary of at most ", sampling::kMaxVocabulary);
  const int32_t source_rows = count_rows(values, 1);
  const Results results =
      indices ? Results{indices, 0, count_rows(indices, 0)} : Results{values, 1, source_rows};
  const FilterArguments unset;
  results.check("top_k", options.top_k, unset.top_k, options.top_ks);
  const sampling::Input input{
      .shape = {results.count, static_cast<int32_t>(values.size(-1)), dtype,
                values.rows_aligned_to(sampling::kRunTokens * size_of(dtype)), of_probs},
      .source_rows = source_rows,
      .joint = options.joint,
      .summarises_sources =
          source_rows < results.count && (!options.temperatures || options.temperatures.numel() == 1),
      .top_k = options.top_k,
      .values = rows_of(values, 1),
      .indices = indices ? index_rows_of(indices) : IntegerRows{},
      .top_ks = options.top_ks ? index_rows_of(options.top_ks) : IntegerRows{},
      .temperature = checked_option(call, results, "temperature", options.temperature, unset.temperature,
                                    options.temperatures, sampling::kMaxTemperature),
      .top_p = checked_option(call, results, "top_p", options.top_p, unset.top_p, options.top_ps, 1.f),
      .min_p = checked_option(call, results, "min_p", options.min_p, unset.min_p, options.min_ps, 1.f),
  };
  if (indices && call.checks_values()) check_indices(call, indices, input);
  return input;
}

bool may_filter(const FilterArguments& options, const sampling::Input& input) {
  return options.top_ks || options.top_ps || options.min_ps || input.count_kept(input.top_k) > 0 ||
         input.top_p.scalar < 1.f || input.min_p.scalar > 0.f;
}

void* take_scratch(Call& call, const Tensor& scratch, sampling::Input& input, bool filters,
                   int64_t more_bytes) {
  const int64_t slices = int64_t{input.summarised_rows()} * input.shape.slices();
  const int64_t tops_begin = round_up(slices * int64_t{sizeof(sampling::Summary)}, 16);
  const bool has_tops = filters && call.on_gpu();
  const int64_t end = tops_begin + (has_tops ? slices * sampling::kSliceBlocks * int64_t{sizeof(float)} : 0);
  char* memory = static_cast<char*>(call.take_scratch(scratch, end + more_bytes));
  if (memory == nullptr) return nullptr;
  input.summaries = reinterpret_cast<sampling::Summary*>(memory);
  input.block_tops = has_tops ? reinterpret_cast<float*>(memory + tops_begin) : nullptr;
  return memory + end;
}

}  // namespace kernrt::ffi
