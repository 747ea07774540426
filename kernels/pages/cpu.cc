#include "kernels/pages/params.h"

namespace kernrt::pages {

// On the CPU, a malformed qo_indptr has been refused by now.
void run_cpu(const LocateParams& params) {
  for (int32_t token = 0; token < params.tokens; ++token) params.store(token, params.locate(token));
}

void run_cpu(const LengthParams& params) {
  for (int32_t request = 0; request < params.batch; ++request) {
    params.kv_lens.store(request, params.length_of(request).value);
  }
}

}  // namespace kernrt::pages
