/* Two processes sum and normalise, with a pair of sockets for their all-gather. */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/native/c_tensors.h"

typedef struct {
  int rank, socket;
} Place;

static int all_gather(void* context, const void* own, void* all, size_t bytes) {
  const Place* place = context;
  memcpy((char*)all + place->rank * bytes, own, bytes);
  return send(place->socket, own, bytes, 0) != (ssize_t)bytes ||
         recv(place->socket, (char*)all + !place->rank * bytes, bytes, MSG_WAITALL) != (ssize_t)bytes;
}

static int broken_gather(void* context, const void* own, void* all, size_t bytes) {
  (void)context, (void)own, (void)all, (void)bytes;
  return 1;
}

static void expect_values(const DLTensor* array, float first, float second) {
  float values[2];
  copy(values, (char*)array->data + OFFSET, sizeof values);
  EXPECT(fabsf(values[0] - first) < 1e-5f && fabsf(values[1] - second) < 1e-5f);
}

static void run_rank(Place place) {
  KernrtAllReduceConfig config;
  kernrt_all_reduce_config_init(&config);
  config.rank = place.rank;
  config.world_size = 2;
  config.gpu = device.device_type == kDLCUDA ? 0 : -1;
  KernrtAllReduce* handle;
  EXPECT(kernrt_all_reduce_create(&config, broken_gather, NULL, &handle) == KERNRT_RUNTIME_ERROR);
  EXPECT(handle == NULL && strstr(kernrt_last_error(), "all_gather failed"));
  EXPECT(kernrt_all_reduce_create(&config, NULL, NULL, &handle) == KERNRT_VALUE_ERROR);
  EXPECT(kernrt_all_reduce_create(&config, all_gather, &place, &handle) == KERNRT_OK);

  const DLDataType float32 = {kDLFloat, 32, 1};
  int64_t shape[] = {2};
  const DLTensor x = tensor(float32, 1, shape, (float[]){1 + place.rank, -2});
  const DLTensor out = tensor(float32, 1, shape, (float[]){NAN, NAN});
  KernrtAllReduceSumArgs sum;
  kernrt_all_reduce_sum_args_init(&sum);
  sum.x = &x;
  sum.out = &out;
  EXPECT(kernrt_all_reduce_sum(NULL, &sum, NULL) == KERNRT_VALUE_ERROR);
  EXPECT(kernrt_all_reduce_sum(handle, &sum, NULL) == KERNRT_OK);
  expect_values(&out, 3, -4);

  const DLTensor residual = tensor(float32, 1, shape, (float[]){2, -1});
  const DLTensor weight = tensor(float32, 1, shape, (float[]){2, 3});
  KernrtAllReduceSumAndAddRmsnormArgs fused;
  kernrt_all_reduce_sum_and_add_rmsnorm_args_init(&fused);
  fused.x = &x;
  fused.residual = &residual;
  fused.weight = &weight;
  EXPECT(kernrt_all_reduce_sum_and_add_rmsnorm(handle, &fused, NULL) == KERNRT_OK);
  expect_values(&residual, 5, -5);
  expect_values(&x, 2, -3);

  EXPECT(kernrt_all_reduce_check(handle) == KERNRT_OK);
  kernrt_all_reduce_destroy(handle);
  kernrt_all_reduce_destroy(NULL);
}

int main(void) {
  int sockets[2], status;
  EXPECT(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
  const pid_t child = fork();
  const int rank = child == 0;
  close(sockets[!rank]);
  run_rank((Place){rank, sockets[rank]});
  if (child > 0) EXPECT(waitpid(child, &status, 0) == child && status == 0);
  return 0;
}
