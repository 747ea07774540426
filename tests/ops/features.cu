// Ops that use all of the authoring surface between them, in one file so that they compile once.
#include <kernrt/op.h>

#include <limits>

using namespace kernrt;

namespace {

// Runs `body(index)` for each index, on either device.
template <class Body>
struct Each {
  int64_t count;
  Body body;
};

template <class Body>
void run_cpu(const Each<Body>& each) {
  parallel_for(each.count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) each.body(index);
  });
}

#ifdef __CUDACC__
template <class Body>
__global__ void each_kernel(Each<Body> each) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < each.count) each.body(index);
}

template <class Body>
void run_cuda(const Each<Body>& each, const Stream& stream) {
  if (each.count > 0) each_kernel<<<ceil_div(each.count, 128), 128, 0, cuda_stream(stream)>>>(each);
}
#endif

template <class Body>
void launch_each(Call& call, int64_t count, Body body) {
  call.launch(Each<Body>{count, body});
}

struct RunningSum {
  static constexpr const char* kName = "running_sum";
  Tensor x, carry, weight, out, largest, scratch;
  int64_t power = 1;
  double scale = 1. / 3, limit = std::numeric_limits<double>::infinity();
  bool negate = false;
  std::string_view direction = "forward";

  void declare(Declaration& op) const {
    op.doc("Cumulative sums of each row's \"terms\".\nThey start from carry.");
    op.input("x", x, "[..., width], float32").rowwise();
    op.updated("carry", carry, "[...]").rowwise();
    op.input("weight", weight, "[width]").optional();
    op.output("out", out, "like x").rowwise();
    op.output("largest", largest, "[...], int32: where the largest term is").optional().rowwise();
    op.scratch(scratch);
    op.option("power", power, "of x");
    op.option("scale", scale, "of each term");
    op.option("limit", limit, "of each term");
    op.option("negate", negate, "each term");
    op.option("direction", direction, "forward or backward");
  }

  struct Term {
    const float *x, *weight;
    float* terms;
    int64_t width, power;
    float scale, limit;

    KERNRT_HD void operator()(int64_t index) const {
      float term = scale * (weight ? weight[index % width] : 1.f);
      for (int64_t step = 0; step < power; ++step) term *= x[index];
      terms[index] = term > limit ? limit : term;
    }
  };

  struct Sum {
    const float* terms;
    float *carry, *out;
    int32_t* largest;
    int64_t width;
    bool backward;

    KERNRT_HD void operator()(int64_t row) const {
      int64_t best = row * width;
      for (int64_t step = 0; step < width; ++step) {
        const int64_t index = row * width + (backward ? width - 1 - step : step);
        out[index] = carry[row] += terms[index];
        if (terms[index] > terms[best]) best = index;
      }
      if (largest) largest[row] = static_cast<int32_t>(best - row * width);
    }
  };

  void run(Call& call) const {
    require(direction == "forward" || direction == "backward", "direction is '", direction, "'");
    x.expect_dense_rows();
    for (const Tensor& tensor : {x, carry, out}) {
      tensor.expect_type(DType::kFloat32);
      tensor.expect_dense();
    }
    out.expect_shape_of(x);
    const int64_t width = x.size(-1), rows = carry.numel();
    require(rows * width == x.numel(), "carry has shape ", carry.shape(),
            ", expected one value for each row");
    if (weight) weight.expect_shape({width}, "[width]");
    auto* terms = static_cast<float*>(call.take_scratch(scratch, 4 * x.numel()));
    launch_each(call, x.numel(),
                Term{x.data<float>(), weight.data<float>(), terms, width, power,
                     static_cast<float>(negate ? -scale : scale), static_cast<float>(limit)});
    launch_each(call, rows,
                Sum{terms, carry.data<float>(), out.data<float>(), largest.data<int32_t>(), width,
                    direction == "backward"});
  }
};

struct Convert {
  static constexpr const char* kName = "convert";
  Tensor x, out;
  std::string_view dtype = "float32";

  void declare(Declaration& op) const {
    op.input("x", x, "");
    op.output("out", out, "");
    op.option("dtype", dtype, "of out");
  }

  template <class From, class To>
  struct Body {
    const From* x;
    To* out;
    KERNRT_HD void operator()(int64_t index) const { out[index] = round_to<To>(as_float(x[index])); }
  };

  template <class From>
  void launch_from(Call& call) const {
    dispatch_float(out.float_type(), [&]<class To>() {
      launch_each(call, x.numel(), Body<From, To>{x.data<From>(), out.data<To>()});
    });
  }

  void run(Call& call) const {
    out.expect_shape_of(x);
    dispatch_float(x.float_type(), [&]<class From>() { launch_from<From>(call); });
  }
};

struct InPlace {
  Tensor x;
  void declare(Declaration& op) const { op.updated("x", x, "float32"); }
};

// The name of a built-in op.
struct Rmsnorm : InPlace {
  static constexpr const char* kName = "rmsnorm";

  struct Body {
    float* x;
    KERNRT_HD void operator()(int64_t index) const { x[index] = 7; }
  };

  void run(Call& call) const { launch_each(call, x.numel(), Body{x.data<float>()}); }
};

struct CpuParams {
  float* x;
  int64_t count;
};

void run_cpu(const CpuParams& params) {
  parallel_for(params.count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      require(params.x[index] >= 0, "x holds ", params.x[index], " at ", index);
      params.x[index] += 1;
    }
  });
}

struct CpuOnly : InPlace {
  static constexpr const char* kName = "cpu_only";
  void run(Call& call) const { call.launch(CpuParams{x.data<float>(), x.numel()}); }
};

struct GpuParams {
  float* x;
  int64_t count;
};

#ifdef __CUDACC__
__global__ void number_threads(float* x) { x[threadIdx.x] = threadIdx.x; }

// The launch fails for more threads than a block can have.
void run_cuda(const GpuParams& params, const Stream& stream) {
  number_threads<<<1, params.count, 0, cuda_stream(stream)>>>(params.x);
}
#endif

struct GpuOnly : InPlace {
  static constexpr const char* kName = "gpu_only";
  void run(Call& call) const { call.launch(GpuParams{x.data<float>(), x.numel()}); }
};

}  // namespace

KERNRT_EXPORT_OP(running_sum, RunningSum);
KERNRT_EXPORT_OP(convert, Convert);
KERNRT_EXPORT_OP(rmsnorm, Rmsnorm);
KERNRT_EXPORT_OP(cpu_only, CpuOnly);
KERNRT_EXPORT_OP(gpu_only, GpuOnly);
