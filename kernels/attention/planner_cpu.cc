#include "kernels/attention/planner.h"

namespace kernrt::attention {

void run_cpu(const PlanParams& params) {
  SerialTeam team;
  plan(params, team);
}

}  // namespace kernrt::attention
