#include "kernels/attention/derived.h"

namespace kernrt::attention {

void run_cpu(const PlanParams& params) {
  SerialTeam team;
  plan(params, team);
}

void run_cpu(const PrefixParams& params) {
  SerialTeam team;
  share_prefixes(params, team);
}

void run_cpu(const SparseParams& params) {
  SerialTeam team;
  note_requests(params.given, params.notes, params.block_tokens, team);
  for (int32_t index = 0; index <= params.rows; ++index) {
    const BlockRow row(params, index);
    row.write(row.keep_blocks(0, 1), 0, 1);
  }
}

}  // namespace kernrt::attention
