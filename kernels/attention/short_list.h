// Plans the short list.
#pragma once

#include "kernels/attention/cutter.h"
#include "kernels/attention/params.h"

namespace kernrt::attention {

struct EvenCuts {
  int64_t cost;
  int32_t workers;

  KERNRT_HD int64_t start(int32_t worker) const { return divide(worker * cost, workers); }
  KERNRT_HD int32_t taker_at(int64_t point) const {
    return static_cast<int32_t>(divide((point + 1) * workers - 1, cost));
  }
};

// Memory is saturated with a few workers idle. So prefer a number that needs no cut, or the same cuts in each
// request, when the requests are equally long.
KERNRT_HD int32_t aligned_workers(int32_t requests, int32_t workers) {
  if (requests == 0) return workers;
  const int32_t aligned =
      requests >= workers ? ceil_div(requests, ceil_div(requests, workers)) : workers / requests * requests;
  return 8 * aligned >= 7 * workers ? aligned : workers;
}

// Cuts the `count` requests in schedule.short_spans, of `steps` in all, evenly among at most `workers`.
template <class Team>
KERNRT_HD void plan_short_list(const PlanParams& params, Team& team, int32_t count, int64_t steps,
                               int32_t workers) {
  const Schedule& schedule = params.schedule;
  const int32_t launched = params.config.short_workers;
  // The division of the SMs leaves no worker to spare.
  if (workers == launched) workers = aligned_workers(count, workers);
  // With few requests, every worker starts about one item. Dear items count unless the lengths look equal.
  const bool are_dear =
      params.config.item_cost > 0 && count > 0 && int64_t{schedule.short_spans[0].steps} * count != steps;
  const int32_t item_cost = are_dear ? params.config.item_cost : count < workers ? 0 : kItemCost;
  const int64_t cost = steps + count * item_cost;
  workers = static_cast<int32_t>(clamped<int64_t>(divide(cost, params.config.min_share), 1, workers));
  const Cutter<EvenCuts> cutter{schedule.short_spans,       count,
                                params.config.short_step,   item_cost,
                                divide(cost, 32 * workers), {cost, workers}};

  // Item `launched + position` is a request's first piece, for the worker that comes from an earlier request.
  team.for_each(launched + count, [&](int32_t index) {
    const int32_t position = index < launched ? cutter.first_position(index) : index - launched;
    WorkItem item = idle_item();
    MergeJob merge{};
    if (position != kNone) {
      const int32_t worker = index < launched ? index : cutter.first_taker(position);
      item.request = schedule.requests[cutter.spans[position].request_index];
      item.key_begin = item.request.first_key;
      item.key_end = item.request.kv_len;
      merge = cutter.cut(item, item.request.q_len * params.shape.group(), position, worker);
      if (cutter.begins_by(position + 1, worker)) item.next = launched + position + 1;
    }
    schedule.short_items[index] = item;
    if (index < launched) schedule.short_merges[index] = merge;
  });
}

// Gives each request a cluster. Its workers are all idle or all busy, if only with no keys.
template <class Team>
KERNRT_HD void plan_clusters(const PlanParams& params, Team& team) {
  const int32_t cluster = params.config.cluster, step = params.config.short_step;
  team.for_each(params.config.short_workers, [&](int32_t worker) {
    const int32_t index = worker / cluster, part = worker % cluster;
    WorkItem item = idle_item();
    const Request request = index < params.batch ? params.schedule.requests[index] : Request{};
    if (request.q_len > 0 && request.kv_len != kNone) {
      const int32_t keys = request.kv_len - request.first_key,
                    share = ceil_div(ceil_div(keys, step), cluster) * step;
      item.request = request;
      item.key_begin = request.first_key + lesser(part * share, keys);
      item.key_end = request.first_key + lesser((part + 1) * share, keys);
    }
    params.schedule.short_items[worker] = item;
  });
}

}  // namespace kernrt::attention
