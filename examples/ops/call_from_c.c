/* Calls an op of one's own with no Python. `python -m kernrt --header` wrote leaky_relu.h. */
#include <stdio.h>

#include "leaky_relu.h"

int main(void) {
  float values[] = {-4, -2, 3}, results[3];
  int64_t shape[] = {3};
  DLTensor x = {.data = values, .device = {kDLCPU, 0}, .ndim = 1, .dtype = {kDLFloat, 32, 1}, .shape = shape};
  DLTensor out = x;
  out.data = results;

  KernrtLeakyReluArgs args;
  kernrt_leaky_relu_args_init(&args);
  args.x = &x;
  args.slope = 0.25;
  if (kernrt_leaky_relu(&args, NULL) != KERNRT_OK) printf("refused: %s\n", kernrt_last_error());

  args.out = &out;
  if (kernrt_leaky_relu(&args, NULL) != KERNRT_OK) return 1;
  printf("%g %g %g\n", results[0], results[1], results[2]);
  return 0;
}
