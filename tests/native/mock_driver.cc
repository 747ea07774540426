// Stands for libcuda and libnvidia-ml on a machine with an sm_90, an sm_75 and an sm_86 GPU.
#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace {
constexpr int kArchs[] = {90, 75, 86};
constexpr int kNotInitialised = 3;
bool driver_started = false;
}  // namespace

extern "C" {

int cuInit(unsigned) {
  std::puts("started the driver");
  std::fflush(stdout);
  driver_started = true;
  return 0;
}
int cuDeviceGetCount(int* count) { return driver_started ? (*count = 3, 0) : kNotInitialised; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? kArchs[device] / 10 : kArchs[device] % 10;
  return attribute != 75 && attribute != 76;
}

int nvmlInit_v2() { return std::getenv("MOCK_NVML_FAILS") != nullptr; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = 3, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, const int** device) { return *device = kArchs + index, 0; }
int nvmlDeviceGetCudaComputeCapability(const int* device, int* major, int* minor) {
  *major = *device / 10;
  *minor = *device % 10;
  return 0;
}
}
