#include <kernrt/op.h>

using namespace kernrt;

template <class T>
struct Params {
  const T* x;
  T* out;
  int64_t count;
  float slope;

  KERNRT_HD void compute(int64_t index) const {  // on either device
    const float value = as_float(x[index]);
    out[index] = round_to<T>(value < 0 ? slope * value : value);
  }
};

template <class T>
void run_cpu(const Params<T>& params) {
  parallel_for(params.count, 1 << 16, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) params.compute(index);
  });
}

#ifdef __CUDACC__
template <class T>
__global__ void kernel(Params<T> params) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < params.count) params.compute(index);
}

template <class T>
void run_cuda(const Params<T>& params, const Stream& stream) {
  if (params.count > 0) kernel<<<ceil_div(params.count, 256), 256, 0, cuda_stream(stream)>>>(params);
}
#endif

struct LeakyRelu {
  static constexpr const char* kName = "leaky_relu";
  Tensor x, out;
  double slope = 0.01;

  void declare(Declaration& op) const {
    op.doc("out = x where x is positive, and slope * x elsewhere.");
    op.input("x", x, "contiguous; float16, bfloat16 or float32").rowwise();
    op.output("out", out, "like x").rowwise();
    op.option("slope", slope, "multiplies the negative values");
  }

  void run(Call& call) const {
    x.expect_dense();
    out.expect_dense();
    out.expect_shape_of(x);
    out.expect_type_of(x);
    dispatch_float(x.float_type(), [&]<class T>() {
      call.launch(Params<T>{x.data<T>(), out.data<T>(), x.numel(), static_cast<float>(slope)});
    });
  }
};

KERNRT_EXPORT_OP(leaky_relu, LeakyRelu);
