/* What plain C can get wrong: each is a status and a message, and the process lives. */
#include <kernrt/kernrt.h>
#include <string.h>

#include "tests/native/expect.h"

#define EXPECT_REFUSED(call, status, message) \
  EXPECT((call) == (status) && strstr(kernrt_last_error(), message) != NULL)

static int64_t width[] = {4};
static float x_values[] = {2, 2, 2, 2}, weight_values[] = {1, 1, 1, 1}, out_values[4];
static const DLTensor x = {x_values, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, width, NULL, 0};
static const DLTensor weight = {weight_values, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, width, NULL, 0};
static const DLTensor out = {out_values, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, width, NULL, 0};

static KernrtRmsnormArgs good_args(void) {
  KernrtRmsnormArgs args;
  kernrt_rmsnorm_args_init(&args);
  args.x = &x;
  args.weight = &weight;
  args.out = &out;
  args.eps = 0;
  return args;
}

static void bad_configurations(void) {
  KernrtAttentionConfig config;
  kernrt_attention_config_init(&config);
  config.num_qo_heads = 10;
  config.num_kv_heads = 4;
  config.head_dim = 128;
  KernrtAttention* attention = (KernrtAttention*)&config;
  EXPECT_REFUSED(kernrt_attention_create(&config, &attention), KERNRT_VALUE_ERROR,
                 "attention_create: num_qo_heads is 10, expected a multiple of num_kv_heads = 4");
  EXPECT(attention == NULL);
  config.num_qo_heads = 8;
  config.dtype = "int8";
  EXPECT_REFUSED(kernrt_attention_create(&config, &attention), KERNRT_TYPE_ERROR, "dtype is 'int8'");
  config.dtype = NULL;
  EXPECT_REFUSED(kernrt_attention_create(&config, &attention), KERNRT_VALUE_ERROR, "dtype is NULL");
  config.dtype = "float16";
  EXPECT_REFUSED(kernrt_attention_create(&config, NULL), KERNRT_VALUE_ERROR, "attention is NULL");
  EXPECT(kernrt_attention_create(&config, &attention) == KERNRT_OK);

  KernrtPlanCapacity capacity;
  kernrt_plan_capacity_init(&capacity);
  KernrtPlan* plan;
  int64_t bytes;
  EXPECT_REFUSED(kernrt_plan_workspace_size(attention, &capacity, NULL), KERNRT_VALUE_ERROR, "bytes is NULL");
  EXPECT_REFUSED(kernrt_plan_create(attention, &capacity, NULL, &plan), KERNRT_VALUE_ERROR,
                 "workspace is NULL");
  EXPECT_REFUSED(kernrt_plan_create(attention, &capacity, &x, &plan), KERNRT_TYPE_ERROR,
                 "workspace has dtype");
  capacity.batch_size = INT64_MAX;
  EXPECT_REFUSED(kernrt_plan_workspace_size(attention, &capacity, &bytes), KERNRT_VALUE_ERROR,
                 "batch_size is");
  kernrt_attention_destroy(attention);
}

static void null_arguments(void) {
  KernrtAttention* attention;
  KernrtPlan* plan;
  int64_t bytes;
  EXPECT_REFUSED(kernrt_attention_create(NULL, &attention), KERNRT_VALUE_ERROR, "NULL");
  EXPECT_REFUSED(kernrt_plan_workspace_size(NULL, NULL, &bytes), KERNRT_VALUE_ERROR, "NULL");
  EXPECT_REFUSED(kernrt_plan_create(NULL, NULL, NULL, &plan), KERNRT_VALUE_ERROR, "NULL");
  EXPECT_REFUSED(kernrt_plan_update(NULL, NULL, NULL), KERNRT_VALUE_ERROR, "plan is NULL");
  EXPECT_REFUSED(kernrt_plan_run(NULL, NULL, NULL), KERNRT_VALUE_ERROR, "plan is NULL");
  EXPECT_REFUSED(kernrt_plan_run_scratch_size(NULL, &bytes), KERNRT_VALUE_ERROR, "plan is NULL");
  EXPECT_REFUSED(kernrt_rmsnorm(NULL, NULL), KERNRT_VALUE_ERROR, "NULL");
  kernrt_plan_destroy(NULL);
  kernrt_attention_destroy(NULL);

  KernrtRmsnormArgs args = good_args();
  EXPECT_REFUSED(kernrt_rmsnorm_scratch_size(&args, NULL), KERNRT_VALUE_ERROR, "bytes is NULL");
  args.weight = NULL;
  EXPECT_REFUSED(kernrt_rmsnorm(&args, NULL), KERNRT_TYPE_ERROR, "rmsnorm: weight is missing");
}

static void malformed_tensors(void) {
  DLTensor bad;
  KernrtRmsnormArgs args = good_args();
  args.x = &bad;
#define EXPECT_X_REFUSED(change, status, message) \
  bad = x, change;                                \
  EXPECT_REFUSED(kernrt_rmsnorm(&args, NULL), status, message)
  int64_t negative[] = {-4}, endless[] = {INT64_C(1) << 62, 4};
  EXPECT_X_REFUSED(bad.data = NULL, KERNRT_VALUE_ERROR, "x has shape [4] and no memory");
  EXPECT_X_REFUSED(bad.shape = NULL, KERNRT_VALUE_ERROR, "x has ndim 1");
  EXPECT_X_REFUSED(bad.ndim = -1, KERNRT_VALUE_ERROR, "x has ndim -1");
  EXPECT_X_REFUSED(bad.shape = negative, KERNRT_VALUE_ERROR, "x has size -4");
  EXPECT_X_REFUSED((bad.ndim = 2, bad.shape = endless), KERNRT_VALUE_ERROR, "x has shape");
  EXPECT_X_REFUSED(bad.byte_offset = 1, KERNRT_VALUE_ERROR, "x starts at");
  EXPECT_X_REFUSED(bad.dtype.lanes = 0, KERNRT_TYPE_ERROR, "x has dtype");
  EXPECT_X_REFUSED(bad.device.device_type = kDLVulkan, KERNRT_VALUE_ERROR, "x is on DLPack device type 7");
  EXPECT_X_REFUSED(bad.device.device_type = kDLCUDA, KERNRT_VALUE_ERROR, "expected the device of x, cuda:0");
}

static void struct_sizes(void) {
  KernrtRmsnormArgs args = good_args();
  const size_t refused[] = {0, sizeof args - 1, sizeof args + 8};
  for (int at = 0; at < 3; ++at) {
    args.struct_size = refused[at];
    EXPECT_REFUSED(kernrt_rmsnorm(&args, NULL), KERNRT_VALUE_ERROR, "struct_size is");
  }

  /* A program compiled before weight_offset existed: what follows its struct is neither written nor read. */
  const KernrtRmsnormArgs good = good_args();
  args.weight_offset = 100;
  kernrt_rmsnorm_defaults(&args, offsetof(KernrtRmsnormArgs, weight_offset));
  EXPECT(args.struct_size == offsetof(KernrtRmsnormArgs, weight_offset));
  EXPECT(args.x == NULL && args.eps == 1e-6 && args.weight_offset == 100);
  args.x = good.x;
  args.weight = good.weight;
  args.out = good.out;
  args.eps = good.eps;
  EXPECT(kernrt_rmsnorm(&args, NULL) == KERNRT_OK && out_values[3] == 1);
}

int main(void) {
  EXPECT(strcmp(kernrt_last_error(), "") == 0);
  bad_configurations();
  null_arguments();
  malformed_tensors();
  struct_sizes();
  return 0;
}
