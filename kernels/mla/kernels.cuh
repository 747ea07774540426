// The launches of one run, and what they need to know of its schedule.
#pragma once

#include "kernels/mla/choose.h"

namespace kernrt::mla {

// The one list that a plan uses.
struct WorkList {
  const attention::WorkItem* items;
  const attention::MergeJob* merges;
  // Its values have the output's type: a lone request's many pieces would take longer to write and read in
  // fp32 than to compute.
  attention::Partials partials;
  int32_t workers;
  bool is_long, is_merged;
};

struct Launch : Params {
  WorkList list;
  Divisor slabs;  // CTAs of a worker

  // What the softmax multiplies scores by, with log2(e) in it. NaN for a bad scale.
  KERNRT_HD float score_scale() const {
    if (!adjusts_scores) return scale_log2;
    const float scale = scoring.sm_scale * attention::kLog2E * scoring.k_scale[0];
    return scale < attention::kLeastScale ? attention::kLeastScale : scale;
  }
};

// Each launches `list.workers * slabs` CTAs, and fills the unscheduled rows unless the list is merged.
void launch_hopper(const Launch& launch, const Stream& stream);
void launch_portable(const Launch& launch, const Stream& stream);
// Must follow a mainloop directly.
void launch_merge(const Launch& launch, const Stream& stream);

}  // namespace kernrt::mla
