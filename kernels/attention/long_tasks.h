// The tasks of the long list: one tile of one KV head each, ordered so that those which run together read the
// same K and V.
#pragma once

#include "kernels/attention/cutter.h"
#include "kernels/attention/params.h"

namespace kernrt::attention {

// K and V of this size stay in L2 while their tiles run.
inline constexpr int64_t kL2Bytes = 16 << 20;

KERNRT_HD int32_t long_tiles(const PlanParams& params, const Request& request) {
  const int32_t rows = request.q_len * params.shape.group();
  return request.kv_len == kNone || rows <= params.config.short_rows ? 0 : ceil_div(rows, kLongRows);
}

// Within a request: groups of heads that fit L2, and within a group the longest tiles first.
KERNRT_HD WorkItem whole_task(const PlanParams& params, int32_t task, int32_t request_index) {
  const Shape& shape = params.shape;
  WorkItem item = idle_item();

  item.request = params.schedule.requests[request_index];
  const int64_t head_bytes =
      int64_t{greater(1, item.request.kv_len - item.request.first_key)} * shape.key_bytes();
  const auto together =
      static_cast<int32_t>(clamped<int64_t>(divide(kL2Bytes, head_bytes), 1, shape.kv_heads));
  const int32_t tiles = long_tiles(params, item.request),
                within = task - params.schedule.first_tasks[request_index];
  const int32_t first_head = within / (tiles * together) * together,
                heads = lesser(together, shape.kv_heads - first_head);
  const int32_t in_group = within - first_head * tiles;
  item.head = first_head + in_group % heads;
  item.row_begin = (tiles - 1 - in_group / heads) * kLongRows;
  const int32_t last_row = item.row_begin + tile_rows(item, shape.group(), kLongRows) - 1;
  const int32_t first_key = greater(
      item.request.first_key, dense_view(shape, item.request, item.row_begin / shape.group()).keys.begin);
  // Blocks lie at the same keys for every tile, as boxes of pages and batch invariance need.
  item.key_begin = first_key == 0 ? 0 : first_key - first_key % params.config.long_step;
  item.key_end = dense_view(shape, item.request, last_row / shape.group()).keys.end;
  return item;
}

// Fills schedule.long_spans, and returns the steps of all tasks.
template <class Team>
KERNRT_HD int64_t measure_long_list(const PlanParams& params, Team& team, int32_t tasks) {
  const Schedule& schedule = params.schedule;
  Span span;
  return team.scan(
      tasks,
      [&](int32_t task) {
        span.request_index =
            first_where(params.batch, [&](int32_t at) { return schedule.first_tasks[at] > task; }) - 1;
        const WorkItem item = whole_task(params, task, span.request_index);
        span.steps = steps_for(item.key_end - item.key_begin, params.config.long_step);
        return int64_t{span.steps};
      },
      [&](int32_t task, int64_t before) {
        schedule.long_spans[task] = {before, span.request_index, span.steps};
      });
}

}  // namespace kernrt::attention
