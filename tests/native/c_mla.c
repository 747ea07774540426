/* Appending to MLA's cache, planning and running from plain C, and what only C can get wrong there. */
#include <math.h>

#include "tests/native/c_tensors.h"

#define EXPECT_REFUSED(call, message) \
  EXPECT((call) == KERNRT_VALUE_ERROR && strstr(kernrt_last_error(), message) != NULL)

enum { HEADS = 3, KEYS = 3, PAGES = 4, PAGE_SIZE = 2 };
static const DLDataType bf16 = {kDLBfloat, 16, 1}, f32 = {kDLFloat, 32, 1}, i32 = {kDLInt, 32, 1};
static const uint16_t zeros[PAGES * PAGE_SIZE * 576];
static const uint16_t ONE = 0x3f80, TWO = 0x4000, THREE = 0x4040;

static DLTensor memory_of(int64_t* bytes) {
  return (DLTensor){allocate(*bytes), device, 1, {kDLUInt, 8, 1}, bytes, NULL, 0};
}

static KernrtPlan* plan_for_one_request(const KernrtAttention* attention) {
  KernrtPlanCapacity capacity;
  kernrt_plan_capacity_init(&capacity);
  capacity.batch_size = 1;
  int64_t bytes;
  EXPECT(kernrt_plan_workspace_size(attention, &capacity, &bytes) == KERNRT_OK);
  const DLTensor workspace = memory_of(&bytes);
  KernrtPlan* plan;
  EXPECT(kernrt_plan_create(attention, &capacity, &workspace, &plan) == KERNRT_OK);
  return plan;
}

static KernrtAttention* create_mla(void) {
  KernrtMlaConfig config;
  kernrt_mla_config_init(&config);
  config.num_heads = HEADS;
  KernrtAttention* mla = (KernrtAttention*)&config;
  EXPECT_REFUSED(kernrt_mla_create(&config, &mla), "mla_create: sm_scale is 0, expected a positive number");
  EXPECT(mla == NULL);
  config.sm_scale = 0.1;
  EXPECT_REFUSED(kernrt_mla_create(&config, NULL), "attention is NULL");
  EXPECT(kernrt_mla_create(&config, &mla) == KERNRT_OK);
  return mla;
}

static void prefixes_and_blocks_are_refused(const KernrtAttention* mla) {
  KernrtPlanCapacity capacity;
  kernrt_plan_capacity_init(&capacity);
  int64_t bytes;
  capacity.prefix_levels = 1;
  EXPECT_REFUSED(kernrt_plan_workspace_size(mla, &capacity, &bytes), "prefix_levels is 1, expected 0: MLA");
  capacity.prefix_levels = 0;
  capacity.block_queries = capacity.block_keys = 16;
  EXPECT_REFUSED(kernrt_plan_workspace_size(mla, &capacity, &bytes), "block_queries is 16, expected 0: MLA");
}

static void the_other_kind_of_plan_is_refused(const KernrtPlan* mla_plan, const KernrtMlaRunArgs* mla_args) {
  KernrtAttentionConfig config;
  kernrt_attention_config_init(&config);
  config.num_qo_heads = HEADS;
  config.num_kv_heads = 1;
  config.head_dim = 512;
  KernrtAttention* attention;
  EXPECT(kernrt_attention_create(&config, &attention) == KERNRT_OK);
  KernrtPlan* plan = plan_for_one_request(attention);
  EXPECT_REFUSED(kernrt_mla_run(plan, mla_args, NULL), "mla_run: plan was made for attention");
  EXPECT_REFUSED(kernrt_mla_run(NULL, mla_args, NULL), "plan is NULL");
  kernrt_plan_destroy(plan);
  kernrt_attention_destroy(attention);

  KernrtPlanRunArgs args;
  kernrt_plan_run_args_init(&args);
  args.q = mla_args->q_nope;
  args.k = args.v = mla_args->cache;
  args.out = mla_args->out;
  EXPECT_REFUSED(kernrt_plan_run(mla_plan, &args, NULL), "plan_run: plan was made for MLA");
}

/* Latents of 1, 2 and 3, on pages 3 and 1. */
static void append_to(const DLTensor* cache) {
  uint16_t values[KEYS][512];
  for (int at = 0; at < 512; ++at) values[0][at] = ONE, values[1][at] = TWO, values[2][at] = THREE;
  const DLTensor latent = tensor(bf16, 2, (int64_t[]){KEYS, 512}, values);
  const DLTensor k_pe = tensor(bf16, 2, (int64_t[]){KEYS, 64}, values);
  const DLTensor slots = tensor(i32, 1, (int64_t[]){KEYS}, (int32_t[]){6, 7, 2});
  KernrtAppendMlaArgs args;
  kernrt_append_mla_args_init(&args);
  args.latent = &latent;
  args.k_pe = &k_pe;
  args.cache = cache;
  args.slots = &slots;
  EXPECT(kernrt_append_mla(&args, NULL) == KERNRT_OK);
}

static void update(const KernrtPlan* plan) {
  const DLTensor kv_lens = tensor(i32, 1, (int64_t[]){1}, (int32_t[]){KEYS});
  KernrtPlanUpdateArgs lengths;
  kernrt_plan_update_args_init(&lengths);
  lengths.kv_lens = lengths.prefix_indptr = lengths.prefix_lens = &kv_lens;
  EXPECT_REFUSED(kernrt_plan_update(plan, &lengths, NULL), "the plan was made without them");
  lengths.prefix_indptr = lengths.prefix_lens = NULL;
  EXPECT(kernrt_plan_update(plan, &lengths, NULL) == KERNRT_OK);
}

/* Queries of zero give the mean of the latents. */
static void expect_the_mean(const DLTensor* out, const DLTensor* lse) {
  uint16_t values[HEADS * 512];
  float sums[HEADS];
  copy(values, (char*)out->data + OFFSET, sizeof values);
  copy(sums, (char*)lse->data + OFFSET, sizeof sums);
  for (int at = 0; at < HEADS * 512; ++at) EXPECT(values[at] == TWO);
  for (int head = 0; head < HEADS; ++head) EXPECT(fabsf(sums[head] - logf(KEYS)) < 0x1p-20f);
}

int main(void) {
  KernrtAttention* mla = create_mla();
  prefixes_and_blocks_are_refused(mla);
  KernrtPlan* plan = plan_for_one_request(mla);
  kernrt_attention_destroy(mla);

  const DLTensor cache = tensor(bf16, 3, (int64_t[]){PAGES, PAGE_SIZE, 576}, zeros);
  const DLTensor q_nope = tensor(bf16, 3, (int64_t[]){1, HEADS, 512}, zeros);
  const DLTensor q_pe = tensor(bf16, 3, (int64_t[]){1, HEADS, 64}, zeros);
  const DLTensor table = tensor(i32, 2, (int64_t[]){1, 2}, (int32_t[]){3, 1});
  const DLTensor out = tensor(bf16, 3, (int64_t[]){1, HEADS, 512}, zeros);
  const DLTensor lse = tensor(f32, 2, (int64_t[]){1, HEADS}, zeros);
  append_to(&cache);
  update(plan);

  int64_t bytes;
  EXPECT(kernrt_plan_run_scratch_size(plan, &bytes) == KERNRT_OK);
  const DLTensor scratch = memory_of(&bytes);
  KernrtMlaRunArgs args;
  kernrt_mla_run_args_init(&args);
  args.q_nope = &q_nope;
  args.q_pe = &q_pe;
  args.cache = &cache;
  args.page_table = &table;
  args.out = &out;
  args.lse = &lse;
  args.scratch = &scratch;
  the_other_kind_of_plan_is_refused(plan, &args);
  --bytes;
  EXPECT_REFUSED(kernrt_mla_run(plan, &args, NULL), "mla_run: scratch has");
  ++bytes;
  EXPECT(kernrt_mla_run(plan, &args, NULL) == KERNRT_OK);
  expect_the_mean(&out, &lse);
  kernrt_plan_destroy(plan);
  return 0;
}
