// gelu(x @ weight.T + bias) in one kernel: a CUTLASS GEMM whose epilogue adds the bias and activates, while
// the products are still in fp32.
#include <kernrt/op.h>

#include <cmath>

#ifdef __CUDACC__
#include <cutlass/epilogue/thread/linear_combination_gelu.h>
#include <cutlass/gemm/device/gemm.h>
#endif

using namespace kernrt;

// The kernel moves 16 bytes at a time.
constexpr int kAlignment = 8;

template <class T>
struct Params {
  const T *x, *weight, *bias;
  T* out;
  int rows, columns, depth;
};

template <class T>
void run_cpu(const Params<T>& params) {
  parallel_for(int64_t{params.rows} * params.columns, 256, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t row = index / params.columns, column = index % params.columns;
      const T *x = params.x + row * params.depth, *weight = params.weight + column * params.depth;
      float sum = as_float(params.bias[column]);
      for (int step = 0; step < params.depth; ++step) sum += as_float(x[step]) * as_float(weight[step]);
      params.out[index] = round_to<T>(0.5f * sum * (1 + std::erf(sum * 0.70710678f)));
    }
  });
}

#ifdef __CUDACC__
template <class T>
void run_cuda(const Params<T>& params, const Stream& stream) {
  using Element = std::conditional_t<std::is_same_v<T, Half>, cutlass::half_t, cutlass::bfloat16_t>;
  using cutlass::gemm::GemmShape;
  using cutlass::layout::ColumnMajor;
  using cutlass::layout::RowMajor;
  // gelu(alpha * accumulator + beta * source)
  using Epilogue = cutlass::epilogue::thread::LinearCombinationGELU<Element, kAlignment, float, float>;
  // Ampere's tensor-core instructions, which later GPUs have too.
  using Gemm = cutlass::gemm::device::Gemm<
      Element, RowMajor, Element, ColumnMajor, Element, RowMajor, float, cutlass::arch::OpClassTensorOp,
      cutlass::arch::Sm80, /*block*/ GemmShape<128, 128, 32>, /*warp*/ GemmShape<64, 64, 32>,
      /*instruction*/ GemmShape<16, 8, 16>, Epilogue,
      cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, /*stages*/ 3, kAlignment, kAlignment>;

  const typename Gemm::Arguments arguments{
      {params.rows, params.columns, params.depth},
      {reinterpret_cast<const Element*>(params.x), RowMajor(params.depth)},
      {reinterpret_cast<const Element*>(params.weight), ColumnMajor(params.depth)},
      {reinterpret_cast<const Element*>(params.bias), RowMajor(int64_t{0})},  // every row is the bias
      {reinterpret_cast<Element*>(params.out), RowMajor(params.columns)},
      {/*alpha*/ 1.f, /*beta*/ 1.f}};
  const cutlass::Status status = Gemm()(arguments, /*workspace*/ nullptr, cuda_stream(stream));
  if (status != cutlass::Status::kSuccess) {
    fail(ErrorKind::kRuntime, "CUTLASS failed: ", cutlassGetStatusString(status));
  }
}
#endif

struct LinearGelu {
  static constexpr const char* kName = "linear_gelu";
  Tensor x, weight, bias, out;

  void declare(Declaration& op) const {
    op.doc("out = gelu(x @ weight.T + bias). All are contiguous, and depth and columns are multiples of 8.");
    op.input("x", x, "[rows, depth], float16 or bfloat16");
    op.input("weight", weight, "[columns, depth], of x's dtype");
    op.input("bias", bias, "[columns], of x's dtype");
    op.output("out", out, "[rows, columns], of x's dtype");
  }

  void run(Call& call) const {
    const DType dtype = x.float_type();
    if (dtype == DType::kFloat32) fail(ErrorKind::kType, "x has dtype float32, expected float16 or bfloat16");
    x.expect_ndim(2, "[rows, depth]");
    weight.expect_shape({kAnySize, x.size(1)}, "[columns, depth]");
    const int64_t rows = x.size(0), columns = weight.size(0), depth = x.size(1);
    bias.expect_shape({columns}, "[columns]");
    out.expect_shape({rows, columns}, "[rows, columns]");
    require(depth > 0 && depth % kAlignment == 0 && columns % kAlignment == 0, "weight has shape ",
            weight.shape(), ", expected multiples of ", kAlignment, " and a depth above 0");
    require(rows <= 1 << 30 && columns <= 1 << 22 && depth <= 1 << 22, "x and weight have shapes ", x.shape(),
            " and ", weight.shape(), ", expected at most 2^30 rows, and 2^22 on the other axes");
    for (const Tensor& tensor : {x, weight, bias, out}) {
      tensor.expect_type_of(x);
      tensor.expect_dense();
      require(tensor.rows_aligned_to(16), tensor.name(), " starts at ", tensor.data(),
              ", expected a multiple of 16 bytes");
    }
    // kernrt lets an output be the very same view as an input, which suits only elementwise ops.
    for (const Tensor& input : {x, weight}) {
      require(call.is_dry_run() || !certainly_overlap(out, input), "out overlaps ", input.name(),
              ", expected separate memory");
    }
    if (out.numel() == 0) return;
    dispatch_16bit(dtype, [&]<class T>() {
      call.launch(Params<T>{x.data<T>(), weight.data<T>(), bias.data<T>(), out.data<T>(),
                            static_cast<int>(rows), static_cast<int>(columns), static_cast<int>(depth)});
    });
  }
};

KERNRT_EXPORT_OP(linear_gelu, LinearGelu);
