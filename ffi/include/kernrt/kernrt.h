/* kernrt's C interface. `python -m kernrt` prints the flags that compile and link against it.
 *
 * Every op takes a struct of arguments. Call its _init first, then set fields: the struct starts with its own
 * size, so a compiled program keeps working when later versions append options. A NULL tensor is an absent
 * one. `stream` is a cudaStream_t, and is not used for tensors on the CPU, where the call returns when it is
 * done.
 *
 * kernrt_<op>_scratch_size checks the arguments without reading any tensor's memory, and gives the bytes
 * that the op's `scratch` must have; 0 for an op that takes none.
 */
#ifndef KERNRT_KERNRT_H_
#define KERNRT_KERNRT_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  KERNRT_OK = 0,
  KERNRT_VALUE_ERROR = 1,   /* a shape, stride, device, size or value; nothing was launched */
  KERNRT_TYPE_ERROR = 2,    /* a dtype, or a missing tensor; nothing was launched */
  KERNRT_RUNTIME_ERROR = 3, /* CUDA failed, or the build has no kernels for the GPU */
} KernrtStatus;

/* The message of this thread's last failed call. Valid until its next failed call. */
const char* kernrt_last_error(void);

const char* kernrt_version(void);

/* clang-format off */
/* BEGIN GENERATED: ffi/generate_header.py writes this part from the ops' declarations. */
/* END GENERATED */
/* clang-format on */

#ifdef __cplusplus
}
#endif

#endif /* KERNRT_KERNRT_H_ */
