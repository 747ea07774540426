/* gemm, linear and grouped_linear from plain C, with null strides and a byte offset. */
#include <kernrt/kernrt.h>
#include <string.h>

#include "tests/native/c_tensors.h"

static const DLDataType f32 = {kDLFloat, 32, 1}, i32 = {kDLInt, 32, 1}, i8 = {kDLInt, 8, 1};

static int holds(const DLTensor* out, const void* expected, size_t bytes) {
  char values[64];
  copy(values, (char*)out->data + OFFSET, bytes);
  return memcmp(values, expected, bytes) == 0;
}

static void gemm_in_place(void) {
  const DLTensor a = tensor(f32, 2, (int64_t[]){3, 2}, (float[]){1, 4, 2, 5, 3, 6});
  const DLTensor b = tensor(f32, 2, (int64_t[]){3, 2}, (float[]){1, 0, 0, 1, 1, 1});
  const DLTensor c = tensor(f32, 2, (int64_t[]){2, 2}, (float[]){1, 2, 3, 4});
  KernrtGemmArgs args;
  kernrt_gemm_args_init(&args);
  args.a = &a;
  args.b = &b;
  args.out = &c;
  args.transpose_a = 1;
  args.beta = 100;
  EXPECT(kernrt_gemm(&args, NULL) == KERNRT_VALUE_ERROR);
  EXPECT(strstr(kernrt_last_error(), "gemm: beta is 100 and c is missing") != NULL);
  args.c = &c;
  EXPECT(kernrt_gemm(&args, NULL) == KERNRT_OK);
  EXPECT(holds(&c, (float[]){104, 205, 310, 411}, sizeof(float[4])));
}

static const int8_t x_values[3][16] = {{1, 2}, {3, 4}, {5, 6}};
static const int8_t weight_values[2][2][16] = {{{1, 0}, {0, 1}}, {{1, 1}, {-1, 1}}};
static const int32_t dirt[6] = {7, 7, 7, 7, 7, 7};

static void scaled_linear(void) {
  const DLTensor x = tensor(i8, 2, (int64_t[]){3, 16}, x_values);
  const DLTensor weight = tensor(i8, 2, (int64_t[]){2, 16}, weight_values[1]);
  const DLTensor scales = tensor(f32, 1, (int64_t[]){2}, (float[]){2, 4});
  const DLTensor bias = tensor(f32, 1, (int64_t[]){2}, (float[]){10, 20});
  const DLTensor out = tensor(f32, 2, (int64_t[]){3, 2}, dirt);
  KernrtLinearArgs args;
  kernrt_linear_args_init(&args);
  args.x = &x;
  args.weight = &weight;
  args.out = &out;
  args.bias = &bias;
  args.x_scale = 0.5;
  args.weight_scales = &scales;
  int64_t scratch_bytes = -1;
  EXPECT(kernrt_linear_scratch_size(&args, &scratch_bytes) == KERNRT_OK && scratch_bytes == 0);
  EXPECT(kernrt_linear(&args, NULL) == KERNRT_OK);
  EXPECT(holds(&out, (float[]){13, 22, 17, 22, 21, 22}, sizeof(float[6])));
  args.weight_scale = 2;
  EXPECT(kernrt_linear(&args, NULL) == KERNRT_VALUE_ERROR);
  EXPECT(strstr(kernrt_last_error(), "weight_scale is 2 and weight_scales is given") != NULL);
}

static void grouped_sums(void) {
  const DLTensor x = tensor(i8, 2, (int64_t[]){3, 16}, x_values);
  const DLTensor weights = tensor(i8, 3, (int64_t[]){2, 2, 16}, weight_values);
  const DLTensor indptr = tensor(i32, 1, (int64_t[]){3}, (int32_t[]){0, 1, 2});
  const DLTensor indices = tensor(i32, 1, (int64_t[]){2}, (int32_t[]){1, 0});
  const DLTensor out = tensor(i32, 2, (int64_t[]){3, 2}, dirt);
  KernrtGroupedLinearArgs args;
  kernrt_grouped_linear_args_init(&args);
  args.x = &x;
  args.weights = &weights;
  args.indptr = &indptr;
  args.weight_indices = &indices;
  args.out = &out;
  EXPECT(kernrt_grouped_linear(&args, NULL) == KERNRT_OK);
  EXPECT(holds(&out, (int32_t[]){3, 1, 3, 4, 0, 0}, sizeof(int32_t[6])));
}

int main(void) {
  gemm_in_place();
  scaled_linear();
  grouped_sums();
  return 0;
}
