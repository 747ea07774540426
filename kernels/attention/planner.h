// The planner: from lengths to a schedule. The CPU and the GPU run this same code.
//
// `Team` supplies the parallelism: for_each(count, body), sync(), and scan(count, load, store), which hands
// `store` the sum of what `load` gave for all lower indices, returns the total, and makes the stores visible.
#pragma once

#include "kernels/attention/long_list.h"
#include "kernels/attention/short_list.h"

namespace kernrt::attention {

// Sums over requests.
struct Totals {
  int64_t keys, short_steps, long_tasks;
  int32_t short_requests, refused;

  KERNRT_HD Totals operator+(const Totals& other) const {
    return {keys + other.keys, short_steps + other.short_steps, long_tasks + other.long_tasks,
            short_requests + other.short_requests, refused + other.refused};
  }
};

struct ReadRequest {
  Request request;
  Totals totals;
};

// Whatever the arrays hold, the request's rows lie within max_tokens. Of the totals, it gives only the keys.
KERNRT_HD ReadRequest read_request(const PlanParams& params, int32_t index) {
  const Shape& shape = params.shape;
  int64_t begin = index, end = index + 1, kv_len = shape.max_kv_len;
  if (params.kv_lens) {
    kv_len = params.kv_lens[index];
  } else {
    end = shape.max_tokens;
  }
  if (params.qo_indptr) {
    begin = params.qo_indptr[index];
    end = params.qo_indptr[index + 1];
  }
  const auto q_begin = static_cast<int32_t>(clamped<int64_t>(begin, 0, shape.max_tokens));
  const auto q_end = static_cast<int32_t>(clamped<int64_t>(end, q_begin, shape.max_tokens));
  const bool refused = q_begin != begin || q_end != end || q_end - q_begin > shape.max_qo_len || kv_len < 0 ||
                       kv_len > shape.max_kv_len;
  Request request{q_begin, q_end - q_begin, refused ? kNone : static_cast<int32_t>(kv_len)};
  request.first_key = refused ? 0 : dense_view(shape, request, 0).keys.begin;
  request.index = index;
  return {request, {clamped<int64_t>(kv_len, 0, INT32_MAX)}};
}

KERNRT_HD ReadRequest measure_request(const PlanParams& params, int32_t index) {
  const auto [request, totals] =
      params.derived ? ReadRequest{params.schedule.requests[index]} : read_request(params, index);
  const int32_t tiles = long_tiles(params, request);
  const bool refused = request.kv_len == kNone, is_short = !refused && request.q_len > 0 && tiles == 0;
  const int32_t short_steps =
      is_short ? steps_for(request.kv_len - request.first_key, params.config.short_step) : 0;
  return {request, {totals.keys, short_steps, int64_t{tiles} * params.shape.kv_heads, is_short, refused}};
}

// How many of each list's workers get work.
struct Division {
  int32_t short_workers, long_workers;
};

// Where the two kernels can run side by side, they share the SMs so as to end together: the short list is
// bound by memory, and the long one by arithmetic.
KERNRT_HD Division divide_sms(const Shape& shape, const Config& config, int64_t short_cost,
                              int64_t long_cost) {
  const Division in_turn{config.short_workers, config.long_workers};
  if (!config.overlap || short_cost == 0 || long_cost == 0) return in_turn;
  const Overlap& rates = config.overlap;
  const float sms = config.long_workers;
  const float bytes = static_cast<float>(short_cost) * config.short_step * shape.kv_heads * shape.key_bytes();
  const float long_ns = static_cast<float>(long_cost) * rates.long_step_ns,
              short_ns = bytes / rates.sm_bytes_per_ns;
  const int32_t head_blocks = shape.kv_heads / config.heads_per_cta;
  const auto balanced = static_cast<int32_t>(config.short_workers * short_ns / (short_ns + long_ns));
  Division best = in_turn;
  float best_ns = long_ns / sms + bytes / rates.gpu_bytes_per_ns;
  for (int32_t workers = greater(balanced, 1); workers <= lesser(balanced + 1, config.short_workers);
       ++workers) {
    const int32_t short_sms = ceil_div(workers * head_blocks, rates.short_ctas_per_sm);
    if (short_sms >= config.long_workers) break;
    const float together_ns = greater(long_ns / (sms - short_sms), short_ns / short_sms);
    if (together_ns >= best_ns) continue;
    best = {workers, config.long_workers - short_sms};
    best_ns = together_ns;
  }
  return best;
}

template <class Team>
KERNRT_HD void plan(const PlanParams& params, Team& team) {
  const Schedule& schedule = params.schedule;
  ReadRequest read;
  const Totals totals = team.scan(
      params.batch, [&](int32_t index) { return (read = measure_request(params, index)).totals; },
      [&](int32_t index, const Totals& before) {
        if (!params.derived)
          read.request.packed_begin = static_cast<int32_t>(lesser<int64_t>(before.keys, INT32_MAX));
        schedule.requests[index] = read.request;
        schedule.first_tasks[index] = static_cast<int32_t>(lesser<int64_t>(before.long_tasks, INT32_MAX));
        if (read.totals.short_requests == 0) return;
        const auto steps = static_cast<int32_t>(read.totals.short_steps);
        schedule.short_spans[before.short_requests] = {before.short_steps, index, steps};
      });

  Header header{.fingerprint = schedule.fingerprint, .batch = params.batch, .refused = totals.refused};
  Division division{params.config.short_workers, 0};
  if (launches_long(params.shape, params.config)) {
    // Only a malformed indptr, whose requests overlap, overflows the list. Its long rows stay unwritten.
    const auto tasks =
        static_cast<int32_t>(totals.long_tasks <= schedule.long_capacity ? totals.long_tasks : 0);
    const int64_t cost = measure_long_list(params, team, tasks) + int64_t{tasks} * kItemCost;
    division =
        divide_sms(params.shape, params.config, totals.short_steps + totals.short_requests * kItemCost, cost);
    header.long_merges = LongList(params, tasks, cost, division.long_workers).plan(team);
  }
  if (params.config.cluster > 0) {
    plan_clusters(params, team);
  } else {
    plan_short_list(params, team, totals.short_requests, totals.short_steps, division.short_workers);
  }

  team.for_each(1, [&](int32_t) {
    if (params.batch > 0) {
      const Request last = schedule.requests[params.batch - 1];
      header.tokens = last.q_begin + last.q_len;
    }
    *schedule.header = header;
  });
}

// A team of one thread.
struct SerialTeam {
  template <class Body>
  void for_each(int32_t count, Body body) {
    for (int32_t index = 0; index < count; ++index) body(index);
  }

  void sync() {}

  template <class Load, class Store>
  auto scan(int32_t count, Load load, Store store) {
    decltype(load(0)) sum{};
    for (int32_t index = 0; index < count; ++index) {
      const auto value = load(index);
      store(index, sum);
      sum = sum + value;
    }
    return sum;
  }
};

}  // namespace kernrt::attention
