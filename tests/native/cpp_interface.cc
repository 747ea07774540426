// kernrt.hpp over hand-built DLTensors: on the CPU, or with -DWITH_CUDA on a stream of a GPU.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <kernrt/kernrt.hpp>
#include <string>
#include <thread>
#include <vector>

#include "tests/native/expect.h"

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace {

#ifdef WITH_CUDA
constexpr DLDevice kDevice{kDLCUDA, 0};
const cudaStream_t stream = [] {
  cudaStream_t made;
  EXPECT(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking) == cudaSuccess);
  return made;
}();

std::shared_ptr<void> allocate(size_t bytes) {
  void* memory;
  EXPECT(cudaMalloc(&memory, bytes) == cudaSuccess);
  return {memory, cudaFree};
}

void copy(void* to, const void* from, size_t bytes) {
  EXPECT(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream) == cudaSuccess);
  EXPECT(cudaStreamSynchronize(stream) == cudaSuccess);
}
#else
constexpr DLDevice kDevice{kDLCPU, 0};
void* const stream = nullptr;

std::shared_ptr<void> allocate(size_t bytes) { return {std::malloc(bytes), std::free}; }
void copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
#endif

using BFloat16 = uint16_t;
constexpr BFloat16 kOne = 0x3f80, kTwo = 0x4000, kSeven = 0x40e0;

template <class T>
constexpr DLDataType kTypeOf{std::is_same_v<T, BFloat16> ? kDLBfloat
                             : std::is_same_v<T, float>  ? kDLFloat
                             : std::is_signed_v<T>       ? kDLInt
                                                         : kDLUInt,
                             8 * sizeof(T), 1};

// A tensor with null strides and a byte_offset, between guards that must never be written.
template <class T>
class Array {
 public:
  Array(std::vector<int64_t> shape, T fill) : shape_(std::move(shape)) {
    for (int64_t size : shape_) count_ *= size;
    memory_ = allocate(bytes());
    tensor = {memory_.get(), kDevice,    static_cast<int32_t>(shape_.size()), kTypeOf<T>, shape_.data(),
              nullptr,       kGuardBytes};
    write(std::vector<T>(count_, fill));
  }
  Array(const Array&) = delete;
  ~Array() { read(); }

  void write(const std::vector<T>& values) {
    std::vector<char> image(bytes(), kGuard);
    std::memcpy(image.data() + kGuardBytes, values.data(), count_ * sizeof(T));
    copy(memory_.get(), image.data(), bytes());
  }

  std::vector<T> read() const {
    std::vector<char> image(bytes());
    copy(image.data(), memory_.get(), bytes());
    EXPECT(std::count(image.begin(), image.begin() + kGuardBytes, kGuard) == kGuardBytes);
    EXPECT(std::count(image.end() - kGuardBytes, image.end(), kGuard) == kGuardBytes);
    std::vector<T> values(count_);
    std::memcpy(values.data(), image.data() + kGuardBytes, count_ * sizeof(T));
    return values;
  }

  template <class Predicate>
  bool all(Predicate holds) const {
    const std::vector<T> values = read();
    return std::all_of(values.begin(), values.end(), holds);
  }

  bool all_equal(T expected) const {
    return all([&](T value) { return value == expected; });
  }

  DLTensor tensor;

 private:
  static constexpr int kGuardBytes = 512;
  static constexpr char kGuard = 0x55;

  size_t bytes() const { return count_ * sizeof(T) + 2 * kGuardBytes; }

  std::vector<int64_t> shape_;
  size_t count_ = 1;
  std::shared_ptr<void> memory_;
};

template <class Body>
bool is_refused(const std::string& message, Body body) {
  try {
    body();
  } catch (const kernrt::StatusError& error) {
    return error.status() == KERNRT_VALUE_ERROR &&
           std::string(error.what()).find(message) != std::string::npos;
  }
  return false;
}

KernrtAttentionConfig config_of(int64_t qo_heads, int64_t kv_heads, int64_t dim) {
  auto config = kernrt::defaults(kernrt_attention_config_init);
  config.num_qo_heads = qo_heads;
  config.num_kv_heads = kv_heads;
  config.head_dim = dim;
  return config;
}

KernrtPlanCapacity capacity_of(int64_t batch, int64_t tokens) {
  auto capacity = kernrt::defaults(kernrt_plan_capacity_init);
  capacity.batch_size = batch;
  capacity.max_tokens = tokens;
  return capacity;
}

// Decode or prefill in which every request's table names one page, whose values are all 2. Workspace and
// scratch have exactly the queried sizes, and start out full of NaN.
struct Problem {
  Problem(const KernrtAttentionConfig& config, int64_t batch, int64_t tokens)
      : capacity(capacity_of(batch, tokens)),
        workspace({kernrt::Attention(config).workspace_size(capacity)}, 0xff),
        plan(kernrt::Attention(config), capacity, workspace.tensor),
        scratch({plan.scratch_size()}, 0xff),
        q({tokens, config.num_qo_heads, config.head_dim}, 0),
        out({tokens, config.num_qo_heads, config.head_dim}, kSeven),
        k({1, 16, config.num_kv_heads, config.head_dim}, kOne),
        v({1, 16, config.num_kv_heads, config.head_dim}, kTwo),
        table({batch, 256}, 0) {
    args.q = &q.tensor;
    args.k = &k.tensor;
    args.v = &v.tensor;
    args.page_table = &table.tensor;
    args.out = &out.tensor;
    args.scratch = &scratch.tensor;
  }

  // The first request has 4096 keys, so that it is split, and all the tokens that the others leave.
  void update() {
    const int64_t batch = capacity.batch_size;
    std::vector<int32_t> lens(batch), ends(batch + 1);
    for (int32_t index = 0; index < batch; ++index) {
      lens[index] = index == 0 ? 4096 : 1 + index % 40;
      ends[index + 1] = static_cast<int32_t>(capacity.max_tokens - batch + index + 1);
    }
    Array<int32_t> kv_lens({batch}, 0), qo_indptr({batch + 1}, 0);
    kv_lens.write(lens);
    qo_indptr.write(ends);
    auto lengths = kernrt::defaults(kernrt_plan_update_args_init);
    lengths.kv_lens = &kv_lens.tensor;
    lengths.qo_indptr = &qo_indptr.tensor;
    plan.update(lengths, stream);
  }

  bool runs_right() {
    out.write(q.read());
    plan.run(args, stream);
    return out.all_equal(kTwo);
  }

  KernrtPlanCapacity capacity;
  Array<uint8_t> workspace;
  kernrt::Plan plan;
  Array<uint8_t> scratch;
  Array<BFloat16> q, out, k, v;
  Array<int32_t> table;
  KernrtPlanRunArgs args = kernrt::defaults(kernrt_plan_run_args_init);
};

void queried_sizes_suffice_and_one_byte_less_is_refused(int64_t tokens) {
  const KernrtAttentionConfig config = config_of(64, 4, 256);
  Problem problem(config, 528, tokens);
  problem.update();
  EXPECT(problem.runs_right());

  auto one_less = [](Array<uint8_t>& array, const std::string& name, auto use) {
    const int64_t needed = array.tensor.shape[0]--;
    EXPECT(is_refused(
        name + " has " + std::to_string(needed - 1) + " bytes, expected at least " + std::to_string(needed),
        use));
    ++array.tensor.shape[0];
  };
  one_less(problem.workspace, "workspace",
           [&] { kernrt::Plan(kernrt::Attention(config), problem.capacity, problem.workspace.tensor); });
  one_less(problem.scratch, "scratch", [&] { problem.plan.run(problem.args, stream); });
  EXPECT(problem.runs_right());
}

void a_plan_that_was_never_updated() {
  for (uint8_t stale : {0x00, 0x01, 0xff}) {
    Problem problem(config_of(8, 2, 128), 3, 40);
    problem.workspace.write(std::vector<uint8_t>(problem.workspace.tensor.shape[0], stale));
    if (kDevice.device_type == kDLCPU) {
      EXPECT(is_refused("plan holds no schedule", [&] { problem.plan.run(problem.args, stream); }));
    } else {
      problem.plan.run(problem.args, stream);
      EXPECT(problem.out.all([](BFloat16 bits) { return (bits & 0x7fff) > 0x7f80; }));
    }
    problem.update();
    EXPECT(problem.runs_right());
  }
}

void a_moved_plan_works_and_the_old_one_is_refused() {
  Problem problem(config_of(8, 2, 128), 3, 3);
  problem.update();
  kernrt::Plan moved = std::move(problem.plan);
  EXPECT(is_refused("plan is NULL", [&] { problem.plan.run(problem.args, stream); }));
  problem.plan = std::move(moved);
  EXPECT(problem.runs_right());
}

void rmsnorm(const DLTensor& x, const DLTensor& weight, const DLTensor& out) {
  auto args = kernrt::defaults(kernrt_rmsnorm_args_init);
  args.x = &x;
  args.weight = &weight;
  args.out = &out;
  kernrt::check(kernrt_rmsnorm(&args, stream));
}

void byte_offset_skips_a_row() {
  Array<float> x({3, 128}, 2), out({3, 128}, -1), weight({128}, 1);
  std::vector<float> rows = x.read();
  std::fill_n(rows.begin(), 128, -1.f);
  x.write(rows);
  for (DLTensor* tensor : {&x.tensor, &out.tensor}) {
    tensor->shape[0] = 2;
    tensor->byte_offset += 512;
  }
  rmsnorm(x.tensor, weight.tensor, out.tensor);
  rows = out.read();
  for (size_t at = 0; at < rows.size(); ++at)
    EXPECT(at < 128 ? rows[at] == -1 : std::abs(rows[at] - 1) < 1e-6f);
}

void an_axis_of_size_one_takes_any_stride() {
  Problem problem(config_of(8, 2, 128), 1, 1);
  problem.update();
  const Array<BFloat16> weight({128}, kSeven);
  for (int64_t stride : {int64_t{0}, int64_t{1}, int64_t{1024}, int64_t{1} << 31}) {
    int64_t token_strides[] = {stride, 128, 1}, cache_strides[] = {stride, 256, 128, 1},
            table_strides[] = {stride, 1};
    problem.q.tensor.strides = problem.out.tensor.strides = token_strides;
    problem.k.tensor.strides = problem.v.tensor.strides = cache_strides;
    problem.table.tensor.strides = table_strides;
    EXPECT(problem.runs_right());
    rmsnorm(problem.out.tensor, weight.tensor, problem.out.tensor);
    EXPECT(problem.out.all_equal(kSeven));
  }
}

void one_request_with_dirty_scratch() {
  const Array<BFloat16> q({9, 8, 64}, 0), k({3000, 2, 64}, kOne), v({3000, 2, 64}, kTwo),
      out({9, 8, 64}, kSeven);
  auto args = kernrt::defaults(kernrt_attention_args_init);
  args.q = &q.tensor;
  args.k = &k.tensor;
  args.v = &v.tensor;
  args.out = &out.tensor;
  int64_t bytes;
  kernrt::check(kernrt_attention_scratch_size(&args, &bytes));
  EXPECT(is_refused("scratch is missing", [&] { kernrt::check(kernrt_attention(&args, stream)); }));
  const Array<uint8_t> scratch({bytes}, 0xff);
  args.scratch = &scratch.tensor;
  kernrt::check(kernrt_attention(&args, stream));
  EXPECT(out.all_equal(kTwo));
}

void a_stack_merges_without_a_log_sum_exp() {
  const Array<BFloat16> outs({4, 3, 64}, kTwo), out({3, 64}, kSeven);
  const Array<float> lses({4, 3}, 0);
  auto args = kernrt::defaults(kernrt_merge_stacked_states_args_init);
  args.out_a = &outs.tensor;
  args.lse_a = &lses.tensor;
  args.out = &out.tensor;
  kernrt::check(kernrt_merge_stacked_states(&args, stream));
  EXPECT(out.all_equal(kTwo));
}

void pages_lead_to_a_slot_of_an_fp8_cache() {
  Array<int32_t> indptr({2}, 0), last({1}, 2), kv_lens({1}, 0), table({1}, 1), requests({1}, 7),
      positions({1}, 7);
  const Array<int64_t> slots({1}, 7);
  indptr.write({0, 1});
  auto lengths = kernrt::defaults(kernrt_kv_lens_from_pages_args_init);
  lengths.page_indptr = &indptr.tensor;
  lengths.last_page_len = &last.tensor;
  lengths.out = &kv_lens.tensor;
  EXPECT(is_refused("page_size is 0", [&] { kernrt::check(kernrt_kv_lens_from_pages(&lengths, stream)); }));
  lengths.page_size = 2;
  kernrt::check(kernrt_kv_lens_from_pages(&lengths, stream));

  auto locate = kernrt::defaults(kernrt_locate_tokens_args_init);
  locate.kv_lens = &kv_lens.tensor;
  locate.page_table = &table.tensor;
  locate.page_indptr = &indptr.tensor;
  locate.requests = &requests.tensor;
  locate.positions = &positions.tensor;
  locate.slots = &slots.tensor;
  locate.page_size = 2;
  kernrt::check(kernrt_locate_tokens(&locate, stream));
  EXPECT(requests.all_equal(0) && positions.all_equal(1) && slots.all_equal(3));

  const Array<BFloat16> k({1, 1, 1}, kTwo);
  Array<uint8_t> k_cache({2, 2, 1, 1}, 0), v_cache({2, 2, 1, 1}, 0);
  k_cache.tensor.dtype.code = v_cache.tensor.dtype.code = kDLFloat8_e4m3fn;
  auto append = kernrt::defaults(kernrt_append_kv_args_init);
  append.k = append.v = &k.tensor;
  append.k_cache = &k_cache.tensor;
  append.v_cache = &v_cache.tensor;
  append.slots = &slots.tensor;
  append.k_scale = 2;
  kernrt::check(kernrt_append_kv(&append, stream));
  const std::vector<uint8_t> one{0, 0, 0, 0x38}, two{0, 0, 0, 0x40};
  EXPECT(k_cache.read() == one && v_cache.read() == two);
}

// Two decodes with q = 0 on one page of e4m3, of which keys 8 to 15 are in the window and have the value 8.
// A v scale of 1/2, and a sink that weighs as much as the keys that are seen, make that 2.
struct Options {
  static constexpr DLDataType kE4m3{kDLFloat8_e4m3fn, 8, 1};
  static constexpr uint8_t kEight = 0x50, kNan = 0x7f;

  explicit Options(int keys_seen) : sinks({8}, std::log(static_cast<float>(keys_seen))) {
    config.kv_dtype = "float8_e4m3fn";
    config.window_left = 7;
    config.soft_cap = 30;
    std::vector<uint8_t> values = cache.read();
    std::fill_n(values.begin(), values.size() / 2, kNan);
    cache.write(values);
    cache.tensor.dtype = kE4m3;
    lengths.kv_lens = &kv_lens.tensor;
  }

  bool runs_right() {
    const kernrt::Attention attention(config);
    const Array<uint8_t> workspace({attention.workspace_size(capacity)}, 0xff);
    kernrt::Plan plan(attention, capacity, workspace.tensor);
    const Array<uint8_t> scratch({plan.scratch_size()}, 0xff);
    const Array<BFloat16> q({2, 8, 80}, 0), out({2, 8, 80}, kSeven);
    const Array<int32_t> table({2, 1}, 0);
    const Array<float> v_scales({2}, 0.5f);
    auto args = kernrt::defaults(kernrt_plan_run_args_init);
    args.q = &q.tensor;
    args.k = args.v = &cache.tensor;
    args.page_table = &table.tensor;
    args.sinks = &sinks.tensor;
    args.v_scales = &v_scales.tensor;
    args.out = &out.tensor;
    args.scratch = &scratch.tensor;
    plan.update(lengths, stream);
    plan.run(args, stream);
    return out.all_equal(kTwo);
  }

  KernrtAttentionConfig config = config_of(8, 2, 80);
  KernrtPlanCapacity capacity = capacity_of(2, 2);
  KernrtPlanUpdateArgs lengths = kernrt::defaults(kernrt_plan_update_args_init);
  Array<float> sinks;
  Array<uint8_t> cache{{1, 16, 2, 80}, kEight};
  Array<int32_t> kv_lens{{2}, 16};
};

void options_with_a_shared_prefix() {
  Options options(8);
  EXPECT(options.runs_right());
  Array<int32_t> indptr({2}, 0), lens({1}, 12);
  indptr.write({0, 2});
  options.lengths.prefix_indptr = &indptr.tensor;
  options.lengths.prefix_lens = &lens.tensor;
  EXPECT(is_refused("prefix", [&] { options.runs_right(); }));
  options.capacity.prefix_levels = 1;
  EXPECT(options.runs_right());
}

void options_with_blocks() {
  Options options(4);
  Array<int32_t> indptr({3}, 0), indices({3}, 0);
  indptr.write({0, 2, 3});
  indices.write({0, 2, 3});
  options.lengths.block_indptr = &indptr.tensor;
  options.lengths.block_indices = &indices.tensor;
  options.capacity.block_queries = 1;
  options.capacity.block_keys = 4;
  options.capacity.max_block_rows = 2;
  options.capacity.max_blocks = 3;
  EXPECT(options.runs_right());
}

// Runs an op with exactly the scratch that it asks for, dirty.
template <class Args, class Size, class Run>
void run_with_scratch(Args& args, Size scratch_size, Run run) {
  int64_t bytes;
  kernrt::check(scratch_size(&args, &bytes));
  Array<uint8_t> scratch({std::max<int64_t>(bytes, 1)}, 0xff);
  args.scratch = &scratch.tensor;
  kernrt::check(run(&args, stream));
}

void a_grammar_and_filters_lead_to_a_token_that_is_verified() {
  constexpr int64_t kVocabulary = 2048;
  Array<float> logits({1, 2, kVocabulary}, 0.f), probs({1, 2, kVocabulary}, NAN);
  Array<int32_t> bitmask({1, 2, kVocabulary / 32}, 0x60), tokens({1, 2}, -2), drafts({1, 1}, 5),
      accepted({1}, -2);
  auto grammar = kernrt::defaults(kernrt_apply_token_bitmask_args_init);
  grammar.logits = &logits.tensor;
  grammar.bitmask = &bitmask.tensor;
  kernrt::check(kernrt_apply_token_bitmask(&grammar, stream));

  auto sample = kernrt::defaults(kernrt_sample_args_init);
  sample.logits = &logits.tensor;
  sample.out = &tokens.tensor;
  sample.top_k = 2;
  sample.top_p = 0.5;
  run_with_scratch(sample, kernrt_sample_scratch_size, kernrt_sample);
  EXPECT(tokens.all_equal(5));

  auto softmax = kernrt::defaults(kernrt_softmax_args_init);
  softmax.logits = &logits.tensor;
  softmax.out = &probs.tensor;
  softmax.top_k = 1;
  run_with_scratch(softmax, kernrt_softmax_scratch_size, kernrt_softmax);
  auto chain = kernrt::defaults(kernrt_verify_chain_args_init);
  tokens.write({-2, -2});
  chain.target_probs = &probs.tensor;
  chain.draft_ids = &drafts.tensor;
  chain.tokens = &tokens.tensor;
  chain.accepted = &accepted.tensor;
  run_with_scratch(chain, kernrt_verify_chain_scratch_size, kernrt_verify_chain);
  EXPECT(tokens.all_equal(5) && accepted.all_equal(1));
}

void latent_attention_on_a_cache_in_two_parts() {
  auto config = kernrt::defaults(kernrt_mla_config_init);
  config.num_heads = 2;
  config.sm_scale = 0.1;
  const kernrt::Attention mla(config);
  auto capacity = kernrt::defaults(kernrt_plan_capacity_init);
  capacity.batch_size = 1;
  Array<uint8_t> workspace({mla.workspace_size(capacity)}, 0xff);
  kernrt::Plan plan(mla, capacity, workspace.tensor);
  Array<int32_t> kv_lens({1}, 512), table({1, 8}, 0);
  auto lengths = kernrt::defaults(kernrt_plan_update_args_init);
  lengths.kv_lens = &kv_lens.tensor;
  plan.update(lengths, stream);

  Array<BFloat16> q_nope({1, 2, 512}, 0), q_pe({1, 2, 64}, 0), out({1, 2, 512}, 0);
  Array<BFloat16> cache({1, 64, 512}, kTwo), pe_cache({1, 64, 64}, kSeven);
  Array<uint8_t> scratch({plan.scratch_size()}, 0xff);
  auto args = kernrt::defaults(kernrt_mla_run_args_init);
  args.q_nope = &q_nope.tensor;
  args.q_pe = &q_pe.tensor;
  args.cache = &cache.tensor;
  args.pe_cache = &pe_cache.tensor;
  args.page_table = &table.tensor;
  args.out = &out.tensor;
  args.scratch = &scratch.tensor;
  args.kv_scale = 0.5;
  plan.run(args, stream);
  EXPECT(out.all_equal(kOne));
}

void a_token_is_rotated_into_the_cache() {
  Array<BFloat16> q({1, 2, 64}, kOne), k({1, 1, 64}, kTwo), v({1, 1, 64}, kSeven);
  Array<BFloat16> k_cache({1, 1, 1, 64}, 0), v_cache({1, 1, 1, 64}, 0);
  Array<int32_t> zero({1}, 0);
  auto args = kernrt::defaults(kernrt_rope_and_append_args_init);
  args.q = &q.tensor;
  args.k = &k.tensor;
  args.v = &v.tensor;
  args.k_cache = &k_cache.tensor;
  args.v_cache = &v_cache.tensor;
  args.positions = args.slots = &zero.tensor;
  kernrt::check(kernrt_rope_and_append(&args, stream));
  EXPECT(q.all_equal(kOne) && k_cache.all_equal(kTwo) && v_cache.all_equal(kSeven));
}

void quantisers_take_dirty_scratch_and_refuse_options_that_conflict() {
  Array<float> x({3, 128}, 254.f), scale({1}, NAN), scales({3, 1}, NAN);
  Array<int8_t> out({3, 128}, 0);
  auto whole = kernrt::defaults(kernrt_quantize_per_tensor_args_init);
  whole.x = &x.tensor;
  whole.out = &out.tensor;
  whole.out_scales = &scale.tensor;
  run_with_scratch(whole, kernrt_quantize_per_tensor_scratch_size, kernrt_quantize_per_tensor);
  EXPECT(scale.all_equal(2.f) && out.all_equal(127));

  auto rows = kernrt::defaults(kernrt_quantize_args_init);
  const auto run = [&] { kernrt::check(kernrt_quantize(&rows, stream)); };
  rows.x = &x.tensor;
  rows.out = &out.tensor;
  rows.scale = 127;
  run();
  EXPECT(out.all_equal(2));
  rows.group_size = 128;
  EXPECT(is_refused("group_size is 128 and out_scales is missing", run));
  rows.out_scales = &scales.tensor;
  EXPECT(is_refused("scale and out_scales are both given", run));
  rows.scale = 1;
  run();
  EXPECT(scales.all_equal(2.f) && out.all_equal(127));
}

void each_thread_has_its_own_message() {
  EXPECT(is_refused("num_qo_heads is 10", [] { kernrt::Attention(config_of(10, 4, 128)); }));
  std::thread([] {
    EXPECT(is_refused("head_dim is 7", [] { kernrt::Attention(config_of(8, 4, 7)); }));
  }).join();
  EXPECT(std::strstr(kernrt_last_error(), "num_qo_heads is 10") != nullptr);
}

}  // namespace

int main() {
  for (int64_t tokens : {528, 537}) queried_sizes_suffice_and_one_byte_less_is_refused(tokens);
  a_plan_that_was_never_updated();
  a_moved_plan_works_and_the_old_one_is_refused();
  byte_offset_skips_a_row();
  an_axis_of_size_one_takes_any_stride();
  one_request_with_dirty_scratch();
  a_stack_merges_without_a_log_sum_exp();
  pages_lead_to_a_slot_of_an_fp8_cache();
  options_with_a_shared_prefix();
  options_with_blocks();
  latent_attention_on_a_cache_in_two_parts();
  a_grammar_and_filters_lead_to_a_token_that_is_verified();
  a_token_is_rotated_into_the_cache();
  quantisers_take_dirty_scratch_and_refuse_options_that_conflict();
  each_thread_has_its_own_message();
}
