/* Plans and runs paged attention from C, with no Python in the process, and checks the result.
 *
 *   cc examples/embed.c $(python -m kernrt --cflags --libs) -lm -o embed && ./embed
 *
 * For a GPU, add: -DWITH_CUDA -I/usr/local/cuda/include -L/usr/local/cuda/lib64 -lcudart
 */
#include <kernrt/kernrt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

enum { QO_HEADS = 8, KV_HEADS = 2, DIM = 128, PAGES = 8, PAGE_SIZE = 16, BATCH = 3, TOKENS = 22, WIDTH = 3 };

/* Two requests that decode one token, around a prompt of 20. */
static const int32_t kv_lens[BATCH] = {40, 20, 5};
static const int32_t qo_indptr[BATCH + 1] = {0, 1, 21, TOKENS};
static const int32_t page_table[BATCH][WIDTH] = {{6, 2, 4}, {0, 7, -1}, {3, -1, -1}};

/* bfloat16 is the upper half of a float. */
static uint16_t q[TOKENS][QO_HEADS][DIM], out[TOKENS][QO_HEADS][DIM];
static uint16_t k[PAGES][PAGE_SIZE][KV_HEADS][DIM], v[PAGES][PAGE_SIZE][KV_HEADS][DIM];

static void fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void check(KernrtStatus status) {
  if (status != KERNRT_OK) fail(kernrt_last_error());
}

/* All memory is the caller's. These three are all that differs between the devices. */
#ifdef WITH_CUDA
static const DLDevice device = {kDLCUDA, 0};

static void* allocate(size_t bytes) {
  void* memory = NULL;
  if (cudaMalloc(&memory, bytes) != cudaSuccess) fail(cudaGetErrorString(cudaGetLastError()));
  return memory;
}

static void copy(void* to, const void* from, size_t bytes) {
  if (cudaMemcpy(to, from, bytes, cudaMemcpyDefault) != cudaSuccess)
    fail(cudaGetErrorString(cudaGetLastError()));
}

static void release(void* memory) { cudaFree(memory); }
#else
static const DLDevice device = {kDLCPU, 0};

static void* allocate(size_t bytes) {
  void* memory = malloc(bytes);
  if (memory == NULL) fail("out of memory");
  return memory;
}

static void copy(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }
static void release(void* memory) { free(memory); }
#endif

/* A dense tensor on the device, holding `values` unless that is NULL. */
static DLTensor tensor(DLDataType dtype, int32_t ndim, int64_t* shape, const void* values) {
  size_t bytes = dtype.bits / 8;
  for (int axis = 0; axis < ndim; ++axis) bytes *= shape[axis];
  const DLTensor made = {
      .data = allocate(bytes), .device = device, .ndim = ndim, .dtype = dtype, .shape = shape};
  if (values != NULL) copy(made.data, values, bytes);
  return made;
}

static void attend(void) {
  const DLDataType bf16 = {kDLBfloat, 16, 1}, i32 = {kDLInt, 32, 1}, u8 = {kDLUInt, 8, 1};
  void* stream = NULL; /* or a cudaStream_t */

  /* Once for a model: the configuration, and a plan with room for the largest batch. */
  KernrtAttentionConfig config;
  kernrt_attention_config_init(&config);
  config.num_qo_heads = QO_HEADS;
  config.num_kv_heads = KV_HEADS;
  config.head_dim = DIM;
  config.dtype = "bfloat16";
  config.causal = 1;
  KernrtAttention* attention;
  check(kernrt_attention_create(&config, &attention));

  KernrtPlanCapacity capacity;
  kernrt_plan_capacity_init(&capacity);
  capacity.batch_size = 16;
  capacity.max_tokens = 256;
  int64_t workspace_bytes, scratch_bytes;
  check(kernrt_plan_workspace_size(attention, &capacity, &workspace_bytes));
  const DLTensor workspace = tensor(u8, 1, &workspace_bytes, NULL);
  KernrtPlan* plan;
  check(kernrt_plan_create(attention, &capacity, &workspace, &plan));
  check(kernrt_plan_run_scratch_size(plan, &scratch_bytes));
  const DLTensor scratch = tensor(u8, 1, &scratch_bytes, NULL);

  /* Once a step: the lengths. */
  const DLTensor lens = tensor(i32, 1, (int64_t[]){BATCH}, kv_lens);
  const DLTensor indptr = tensor(i32, 1, (int64_t[]){BATCH + 1}, qo_indptr);
  KernrtPlanUpdateArgs lengths;
  kernrt_plan_update_args_init(&lengths);
  lengths.kv_lens = &lens;
  lengths.qo_indptr = &indptr;
  check(kernrt_plan_update(plan, &lengths, stream));

  /* Once a layer. */
  int64_t token_shape[] = {TOKENS, QO_HEADS, DIM}, cache_shape[] = {PAGES, PAGE_SIZE, KV_HEADS, DIM};
  const DLTensor queries = tensor(bf16, 3, token_shape, q), output = tensor(bf16, 3, token_shape, NULL);
  const DLTensor keys = tensor(bf16, 4, cache_shape, k), values = tensor(bf16, 4, cache_shape, v);
  const DLTensor table = tensor(i32, 2, (int64_t[]){BATCH, WIDTH}, page_table);
  KernrtPlanRunArgs args;
  kernrt_plan_run_args_init(&args);
  args.q = &queries;
  args.k = &keys;
  args.v = &values;
  args.page_table = &table;
  args.out = &output;
  args.scratch = &scratch;
  check(kernrt_plan_run(plan, &args, stream));
  copy(out, output.data, sizeof out);

  kernrt_plan_destroy(plan);
  kernrt_attention_destroy(attention);
  const DLTensor* owned[] = {&workspace, &scratch, &lens, &indptr, &queries, &output, &keys, &values, &table};
  for (size_t at = 0; at < sizeof owned / sizeof *owned; ++at) release(owned[at]->data);
}

static double widen(uint16_t half) {
  const uint32_t bits = (uint32_t)half << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static void fill_from_minus_1_to_1(void* halves, size_t bytes) {
  for (size_t at = 0; at < bytes / 2; ++at) {
    const float value = (float)(2. * rand() / RAND_MAX - 1);
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    ((uint16_t*)halves)[at] = (uint16_t)(bits >> 16);
  }
}

/* Compares one row with attention by its definition. */
static void check_row(int request, int token, int head) {
  const int visible = kv_lens[request] - (qo_indptr[request + 1] - 1 - token);
  const int kv_head = head / (QO_HEADS / KV_HEADS);
  double mass = 0, sums[DIM] = {0};
  for (int key = 0; key < visible; ++key) {
    const int page = page_table[request][key / PAGE_SIZE], slot = key % PAGE_SIZE;
    double score = 0;
    for (int d = 0; d < DIM; ++d) score += widen(q[token][head][d]) * widen(k[page][slot][kv_head][d]);
    const double weight = exp(score / sqrt(DIM));
    mass += weight;
    for (int d = 0; d < DIM; ++d) sums[d] += weight * widen(v[page][slot][kv_head][d]);
  }
  for (int d = 0; d < DIM; ++d) {
    /* The weights and the output are each rounded to 8 bits, and no value is above 1. */
    if (!(fabs(widen(out[token][head][d]) - sums[d] / mass) <= 2. / 256)) fail("the output is wrong");
  }
}

int main(void) {
  fill_from_minus_1_to_1(q, sizeof q);
  fill_from_minus_1_to_1(k, sizeof k);
  fill_from_minus_1_to_1(v, sizeof v);
  attend();
  for (int request = 0; request < BATCH; ++request) {
    for (int token = qo_indptr[request]; token < qo_indptr[request + 1]; ++token) {
      for (int head = 0; head < QO_HEADS; ++head) check_row(request, token, head);
    }
  }
  printf("kernrt %s: paged attention on the %s is right\n", kernrt_version(),
         device.device_type == kDLCUDA ? "GPU" : "CPU");
  return 0;
}
