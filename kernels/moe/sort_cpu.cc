#include <algorithm>

#include "kernels/moe/sort.h"

namespace kernrt::moe {

void run_cpu(const SortParams& params) {
  const int32_t experts = params.choices.local_experts;
  int32_t counts[kMaxExperts] = {}, next_rows[kMaxExperts];
  for (int32_t number = 0; number < params.count(); ++number) {
    if (const int32_t expert = params.expert_of(number); expert >= 0) ++counts[expert];
  }
  params.indptr[0] = 0;
  for (int32_t expert = 0; expert < experts; ++expert) {
    next_rows[expert] = params.indptr[expert];
    params.indptr[expert + 1] = next_rows[expert] + params.padded(counts[expert]);
  }
  if (params.order != nullptr) {
    std::fill_n(params.order, params.rows, kUnused);
    std::fill_n(params.block_experts, params.block.quotient(params.rows), kUnused);
  }
  for (int32_t number = 0; number < params.count(); ++number) {
    int32_t expert = params.expert_of(number);
    if (expert >= 0 && counts[expert]-- <= 0) expert = kBadExpert;  // another thread has changed the ids
    params.record(number, expert, expert < 0 ? expert : next_rows[expert]++);
  }
}

}  // namespace kernrt::moe
