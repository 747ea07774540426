#include "ffi/ops/apart.h"
#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"
#include "kernels/bits/bitmask.h"
#include "kernels/bits/packing.h"

namespace kernrt::ffi {
namespace {

void expect_type_among(const Tensor& tensor, std::initializer_list<DLDataType> types, const char* names) {
  for (DLDataType type : types) {
    if (same_type(tensor.dtype(), type)) return;
  }
  fail(ErrorKind::kType, tensor.name(), " has dtype ", TypeName{tensor.dtype()}, ", expected ", names);
}

struct ApplyTokenBitmask {
  static constexpr const char* kName = "apply_token_bitmask";
  Tensor logits, bitmask, indices;

  void declare(Declaration& op) const {
    op.doc("Sets logit t of a row to -inf where bit t % 32 of word t / 32 of its mask is 0.");
    op.updated("logits", logits, "[..., vocabulary], float16, bfloat16 or float32");
    op.input("bitmask", bitmask, "[..., words], int32 or uint32; logits beyond it stay as they are");
    op.input("indices", indices,
             "[count], int32 or int64: the only rows to mask, of two 2-D arrays; -1 is padding")
        .optional();
  }

  void run(Call& call) const {
    const DType dtype = logits.float_type();
    expect_type_among(bitmask, {{kDLInt, 32, 1}, {kDLUInt, 32, 1}}, "int32 or uint32");
    if (indices) {
      logits.expect_ndim(2, "[rows, vocabulary], since indices is given");
      bitmask.expect_ndim(2, "[rows, words], since indices is given");
      indices.expect_ndim(1, "[count]");
    } else {
      require(logits.ndim() > 0, "logits has shape [], expected [..., vocabulary]");
      require(bitmask.ndim() > 0, "bitmask has shape [], expected [..., words]");
      expect_leading_axes_of(bitmask, 1, logits, 1);
    }
    require(logits.size(-1) <= bits::kMaxVocabulary, "logits has shape ", logits.shape(),
            ", expected a vocabulary of at most 2^30");
    expect_apart(call, logits, bitmask);
    const int32_t rows = lesser(count_rows(logits, 1), count_rows(bitmask, 1));
    const int64_t masked_columns = lesser(bitmask.size(-1), bits::kMaxVocabulary) * bits::kWordBits;
    const auto columns = static_cast<int32_t>(lesser(logits.size(-1), masked_columns));
    const bits::BitmaskParams params{
        .selected = indices ? count_rows(indices, 0) : rows,
        .rows = rows,
        .columns = columns,
        .dtype = dtype,
        .aligned = logits.stride(-1) == 1 && bitmask.stride(-1) == 1 && logits.rows_aligned_to(kPackBytes) &&
                   columns % (kPackBytes / size_of(dtype)) == 0,
        .logit_stride = logits.stride(-1),
        .word_stride = bitmask.stride(-1),
        .indices = indices.indices(),
        .logits = rows_of(logits, 1),
        .bitmask = rows_of(bitmask, 1),
    };
    if (indices && call.checks_values()) check_indices(call, params);
    call.launch(params);
  }

 private:
  void check_indices(Call& call, const bits::BitmaskParams& params) const {
    const IndexArray on_host = call.indices_on_host(indices);
    for (int32_t at = 0; at < params.selected; ++at) {
      require(on_host[at] == bits::kPadding || params.has_row(on_host[at]), "indices holds ", on_host[at],
              " at ", at, ", expected one of the ", params.rows,
              " rows that logits and bitmask both have, or -1 for padding");
    }
  }
};

// What the two ways to pack share.
struct Packing {
  Tensor x, out;
  std::string_view bitorder = "big";

  void declare_order(Declaration& op) const {
    op.option("bitorder", bitorder,
              "big puts a byte's first element in its highest bit, and little in its lowest");
  }

  bool is_big_endian() const {
    require(bitorder == "big" || bitorder == "little", "bitorder is '", bitorder,
            "', expected 'big' or 'little'");
    return bitorder == "big";
  }

  void check_arrays(const Call& call) const {
    expect_type_among(x, {{kDLBool, 8, 1}, {kDLInt, 8, 1}, {kDLUInt, 8, 1}}, "bool, int8 or uint8");
    expect_type_among(out, {{kDLUInt, 8, 1}}, "uint8");
    x.expect_dense_rows();
    out.expect_dense_rows();
    expect_apart(call, out, x);
  }
};

struct PackBits : Packing {
  static constexpr const char* kName = "packbits";

  void declare(Declaration& op) const {
    op.doc(
        "Packs the last axis eight elements to a byte, with a 1 for each that is not 0, and pads with "
        "zeros.");
    op.input("x", x, "[..., length], bool, int8 or uint8").rowwise();
    op.output("out", out, "[..., ceil(length / 8)], uint8").rowwise();
    declare_order(op);
  }

  void run(Call& call) const {
    check_arrays(call);
    expect_leading_axes_of(out, 1, x, 1);
    const bits::PackParams params{count_rows(x, 1), x.size(-1), is_big_endian(), rows_of(x, 1),
                                  rows_of(out, 1)};
    require(out.size(-1) == params.row_bytes(), "out has shape ", out.shape(), ", expected a last axis of ",
            params.row_bytes(), " bytes");
    call.launch(params);
  }
};

struct SegmentPackBits : Packing {
  static constexpr const char* kName = "segment_packbits";
  Tensor indptr, out_indptr;

  void declare(Declaration& op) const {
    op.doc("As packbits, for segments of one array. Each starts on a byte of its own.");
    op.input("x", x, "[length], bool, int8 or uint8");
    op.input("indptr", indptr, "[segments + 1], int32 or int64: where each segment begins in x");
    op.output("out", out, "uint8, at least [(length + 7 * segments) / 8]; zero after the last segment");
    op.output("out_indptr", out_indptr, "[segments + 1], int32 or int64: where each segment begins in out");
    declare_order(op);
  }

  void run(Call& call) const {
    x.expect_ndim(1, "[length]");
    require(indptr.ndim() == 1 && indptr.size(0) > 0, "indptr has shape ", indptr.shape(),
            ", expected [segments + 1]");
    out.expect_ndim(1, "[bytes]");
    check_arrays(call);
    out_indptr.expect_shape_of(indptr);
    expect_apart(call, out_indptr, indptr);
    const bits::SegmentParams params{
        .segments = count_rows(indptr, 0) - 1,
        .length = x.size(0),
        .capacity = out.size(0),
        .big_endian = is_big_endian(),
        .x = x.data<uint8_t>(),
        .out = out.data<uint8_t>(),
        .indptr = indptr.indices(),
        .out_indptr = out_indptr.indices(),
    };
    const int64_t most_bytes = (params.length + int64_t{7} * params.segments) / 8;
    require(params.capacity >= most_bytes, "out has ", params.capacity,
            " bytes, expected at least (length + 7 * segments) / 8 = ", most_bytes);
    require(params.out_indptr.wide || most_bytes <= INT32_MAX,
            "out_indptr is int32 and the segments may take ", most_bytes, " bytes, expected int64");
    if (call.checks_values()) check_indptr(call, params);
    call.launch(params);
  }

 private:
  void check_indptr(Call& call, const bits::SegmentParams& params) const {
    const IndexArray on_host = call.indices_on_host(indptr);
    require(on_host[0] == 0, "indptr starts at ", on_host[0], ", expected 0");
    for (int32_t at = 1; at <= params.segments; ++at) {
      require(on_host[at] >= on_host[at - 1] && on_host[at] <= params.length, "indptr holds ", on_host[at],
              " at ", at, ", expected ", on_host[at - 1], " to the length of x, ", params.length);
    }
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(apply_token_bitmask, kernrt::ffi::ApplyTokenBitmask);
KERNRT_EXPORT_OP(packbits, kernrt::ffi::PackBits);
KERNRT_EXPORT_OP(segment_packbits, kernrt::ffi::SegmentPackBits);
