#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"
#include "kernels/common/cpu_rows.h"
#include "kernels/sampling/config.h"

namespace kernrt::ffi {
namespace {

IntegerRows::Type integer_type(const Tensor& tensor) {
  const DLDataType dtype = tensor.dtype();
  if (same_type(dtype, {kDLInt, 32, 1})) return IntegerRows::Type::kInt32;
  if (same_type(dtype, {kDLUInt, 32, 1})) return IntegerRows::Type::kUInt32;
  if (same_type(dtype, {kDLInt, 64, 1}) || same_type(dtype, {kDLUInt, 64, 1}))
    return IntegerRows::Type::k64Bit;
  fail(ErrorKind::kType, tensor.name(), " has dtype ", TypeName{dtype},
       ", expected int32, int64, uint32 or uint64");
}

struct Sample {
  static constexpr const char* kName = "sample";
  Tensor logits, out, scratch, seeds, offsets, temperatures;
  int64_t seed = 0;
  int64_t offset = 0;
  double temperature = 1.0;

  void declare(Declaration& op) const {
    op.doc("Draws a token from softmax(logits / temperature) for each row, or -1 if all are NaN or -inf.");
    op.input("logits", logits, "[..., vocabulary], float16, bfloat16 or float32");
    op.output("out", out, "[...], int32");
    op.scratch(scratch);
    op.option("seed", seed, "any 64 bits; a seed that rows share is mixed with the row's number");
    op.input("seeds", seeds, "in place of seed: [...] or one element, of 32- or 64-bit integers").optional();
    op.option("offset", offset, "any 64 bits; advance it for each draw with the same seed");
    op.input("offsets", offsets, "in place of offset: [...] or one element, of 32- or 64-bit integers")
        .optional();
    op.option("temperature", temperature, "0 takes the greatest logit");
    op.input("temperatures", temperatures,
             "in place of temperature: [...] or one element, of any float dtype")
        .optional();
  }

  void run(Call& call) const {
    const DType dtype = logits.float_type();
    logits.expect_dense_rows();
    require(logits.size(-1) <= sampling::kMaxVocabulary, "logits has shape ", logits.shape(),
            ", expected a vocabulary of at most ", sampling::kMaxVocabulary);
    if (!same_type(out.dtype(), {kDLInt, 32, 1})) {
      fail(ErrorKind::kType, "out has dtype ", TypeName{out.dtype()}, ", expected int32");
    }
    expect_leading_axes_of(out, 0, logits, 1);
    check_option("seed", seed, Sample{}.seed, seeds);
    check_option("offset", offset, Sample{}.offset, offsets);
    check_option("temperature", temperature, Sample{}.temperature, temperatures);
    require(temperature >= 0 && sampling::is_temperature(static_cast<float>(temperature)), "temperature is ",
            temperature, ", expected 0 to ", sampling::kMaxTemperature);

    const sampling::Shape shape{count_rows(logits, 1), static_cast<int32_t>(logits.size(-1)), dtype,
                                logits.rows_aligned_to(kPackBytes)};
    const sampling::Params params{
        .shape = shape,
        .seed = seed,
        .offset = offset,
        .temperature = static_cast<float>(temperature),
        .temperatures_dtype = temperatures ? temperatures.float_type() : DType::kFloat32,
        .rows_share_seed = !seeds || seeds.numel() == 1,
        .partials = static_cast<sampling::Candidate*>(
            call.take_scratch(scratch, call.on_gpu() ? sampling::scratch_bytes(shape) : 0)),
        .logits = rows_of(logits, 1),
        .out = rows_of(out, 0),
        .temperatures = rows_of(temperatures, 0),
        .seeds = seeds ? IntegerRows{rows_of(seeds, 0), integer_type(seeds)} : IntegerRows{},
        .offsets = offsets ? IntegerRows{rows_of(offsets, 0), integer_type(offsets)} : IntegerRows{},
    };
    if (temperatures && call.checks_values()) check_temperatures(call, params);
    call.launch(params);
  }

 private:
  template <class Scalar>
  void check_option(const char* name, Scalar scalar, Scalar unset, const Tensor& array) const {
    if (!array) return;
    require(scalar == unset, name, " is ", scalar, " and ", array.name(),
            " is given, expected only one of them");
    require(array.numel() == 1 || has_leading_axes_of(array, 0, logits, 1), array.name(), " has shape ",
            array.shape(), ", expected one element or one a row, ", out.shape());
  }

  void check_temperatures(Call& call, const sampling::Params& params) const {
    const Rows on_host = rows_on_host(call, temperatures, params.temperatures);
    for (int32_t row = 0; row < params.shape.rows; ++row) {
      const float value = read_float(on_host.at<void>(row), 0, params.temperatures_dtype);
      require(sampling::is_temperature(value), "temperatures holds ", value, " for row ", row,
              ", expected 0 to ", sampling::kMaxTemperature);
    }
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(sample, kernrt::ffi::Sample);
