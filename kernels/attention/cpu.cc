// Attention on the CPU, from the same schedule as on the GPU. A task is one work item of one KV head.
//
// A vector's lanes are rows of the tile, so the softmax needs no step across lanes, and both products
// multiply a vector by a single element of K or V.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "kernels/attention/params.h"
#include "kernels/common/simd.h"
#include "kernels/common/thread_pool.h"

namespace kernrt::attention {
namespace {

using simd::Floats;
using simd::kLanes;

constexpr int kBlockKeys = 32;
constexpr int kUnroll = 8;  // independent sums, to cover the latency of a multiply-add
constexpr int kMaxDim = 256;
constexpr float kLn2 = std::numbers::ln2_v<float>;

// The code outside simd::vectorised takes a vector's alignment to be 16, and the code inside it 32.
struct alignas(sizeof(Floats)) RowGroup {
  Floats q[kMaxDim], sums[kMaxDim];
  Floats peak, mass;  // the greatest score so far, and the sum of exp(score - peak)
  simd::Ints visible;
};

struct KeyBlock {
  float k[kBlockKeys][kMaxDim], v[kBlockKeys][kMaxDim];
};

template <class From, class To>
void convert_row(const From* source, To* target, int dim) {
  for (int d = 0; d < dim; d += kLanes) simd::store(target + d, simd::load(source + d));
}

// Keys beyond `count` become zeros: their memory is not the request's.
template <class T>
void load_keys(const RunParams& params, int64_t origin, int head, int first, int count, KeyBlock& block) {
  const int dim = params.shape.head_dim;
  for (int key = 0; key < count; ++key) {
    const KeyPlace place{static_cast<int32_t>(params.table.page_id(origin, first + key)),
                         params.table.slot_of(origin, first + key)};
    convert_row(params.k.at<T>(place, head), block.k[key], dim);
    convert_row(params.v.at<T>(place, head), block.v[key], params.shape.head_dim_v);
  }
  for (int key = count; key < round_up(count, kUnroll); ++key) std::fill_n(block.k[key], dim, 0.f);
}

void attend(const KeyBlock& block, int first, int count, const Shape& shape, float scale, RowGroup& rows) {
  Floats scores[kBlockKeys];
  for (int key = 0; key < count; key += kUnroll) {
    Floats dots[kUnroll] = {};
    for (int d = 0; d < shape.head_dim; ++d) {
      for (int i = 0; i < kUnroll; ++i) dots[i] += rows.q[d] * block.k[key + i][d];
    }
    for (int i = 0; i < kUnroll; ++i)
      scores[key + i] = first + key + i < rows.visible ? dots[i] * scale : -INFINITY;
  }

  Floats peak = rows.peak;
  for (int key = 0; key < count; ++key) peak = simd::max(peak, scores[key]);
  const Floats base = peak == -INFINITY ? 0.f : peak;
  const Floats decay = simd::exp(rows.peak - base);
  Floats mass{};
  for (int key = 0; key < count; ++key) mass += scores[key] = simd::exp(scores[key] - base);
  rows.peak = peak;
  rows.mass = rows.mass * decay + mass;

  for (int d = 0; d < shape.head_dim_v; d += kUnroll) {
    Floats sums[kUnroll] = {};
    for (int key = 0; key < count; ++key) {
      for (int i = 0; i < kUnroll; ++i) sums[i] += scores[key] * block.v[key][d + i];
    }
    for (int i = 0; i < kUnroll; ++i) rows.sums[d + i] = rows.sums[d + i] * decay + sums[i];
  }
}

template <class T>
void store_row(const RunParams& params, RunParams::QueryPlace place, const float* values, float lse) {
  convert_row(values, params.out.at<T>(place.token, place.head), params.shape.head_dim_v);
  if (params.lse.data) *params.lse.at<float>(place.token, place.head) = lse;
}

template <class T>
void run_item(const RunParams& params, const WorkItem& item, int slot_head, int most_rows,
              const Partials& partials) {
  const int head = item.head + slot_head, dim = params.shape.head_dim_v,
            rows = tile_rows(item, params.group.value(), most_rows);
  std::vector<RowGroup> groups(ceil_div(rows, kLanes));
  float values[kMaxDim];
  for (RowGroup& group : groups) group.peak = simd::splat(-INFINITY);
  for (int row = 0; row < rows; ++row) {
    RowGroup& group = groups[row / kLanes];
    const auto place = params.query_of(item.request.q_begin, head, item.row_begin + row);
    convert_row(params.q.at<T>(place.token, place.head), values, params.shape.head_dim);
    for (int d = 0; d < params.shape.head_dim; ++d) group.q[d][row % kLanes] = values[d];
    group.visible[row % kLanes] =
        visible_keys(item.request, place.token - item.request.q_begin, params.shape.causal);
  }

  const int64_t origin = params.table.origin_of(item.request_index, item.request);
  KeyBlock block;
  for (int first = item.key_begin; first < item.key_end; first += kBlockKeys) {
    const int count = lesser(kBlockKeys, item.key_end - first);
    load_keys<T>(params, origin, head, first, count, block);
    for (RowGroup& group : groups) attend(block, first, count, params.shape, params.scale_log2 * kLn2, group);
  }

  for (int row = 0; row < rows; ++row) {
    const RowGroup& group = groups[row / kLanes];
    const float mass = group.mass[row % kLanes], lse = group.peak[row % kLanes] + std::log(mass);
    for (int d = 0; d < dim; ++d) values[d] = mass == 0 ? 0 : group.sums[d][row % kLanes] / mass;
    if (item.slot == kNone) {
      store_row<T>(params, params.query_of(item.request.q_begin, head, item.row_begin + row), values, lse);
    } else {
      const int64_t index = partials.index(item.slot, slot_head, row);
      std::copy_n(values, dim, partials.values + index * dim);
      partials.lse[index] = lse / kLn2;
    }
  }
}

template <class T>
void run_merge(const RunParams& params, const MergeJob& job, int slot_head, const Partials& partials) {
  const int head = job.head + slot_head, dim = params.shape.head_dim_v;
  for (int row = job.share; row < job.rows; row += job.shares) {
    auto index = [&](int slot) -> int64_t { return partials.index(job.first_slot + slot, slot_head, row); };
    float peak = -INFINITY, mass = 0, values[kMaxDim] = {};
    for (int slot = 0; slot < job.slots; ++slot) peak = greater(peak, partials.lse[index(slot)]);
    if (peak == -INFINITY) peak = 0;
    for (int slot = 0; slot < job.slots; ++slot) {
      const float weight = std::exp2(partials.lse[index(slot)] - peak);
      mass += weight;
      for (int d = 0; d < dim; ++d) values[d] += weight * partials.values[index(slot) * dim + d];
    }
    for (int d = 0; d < dim && mass != 0; ++d) values[d] /= mass;
    store_row<T>(params, params.query_of(job.q_begin, head, job.row_begin + row), values,
                 (peak + std::log2(mass)) * kLn2);
  }
}

template <class T>
void run(const RunParams& params) {
  const Schedule& schedule = params.schedule;
  const Header& header = *schedule.header;
  const Scratch& scratch = params.scratch;
  const int heads = params.shape.kv_heads;
  // Calls task(is_long, worker, head): once for each long worker, and for each head of each short one.
  auto for_each_worker = [&](int long_workers, auto task) {
    parallel_for(long_workers + int64_t{params.config.short_workers} * heads, 1,
                 [&](int64_t begin, int64_t end) {
                   for (int64_t at = begin; at < end; ++at) {
                     const bool is_long = at < long_workers;
                     const int worker = is_long ? at : (at - long_workers) / heads,
                               head = is_long ? 0 : (at - long_workers) % heads;
                     simd::vectorised([&] { task(is_long, worker, head); });
                   }
                 });
  };
  auto partials = [&](bool is_long) { return is_long ? scratch.long_partials : scratch.short_partials; };

  for_each_worker(launches_long(params.shape, params.config) ? params.config.long_workers : 0,
                  [&](bool is_long, int worker, int head) {
                    const WorkItem* items = is_long ? schedule.long_items : schedule.short_items;
                    for (int at = worker; at != kNone && items[at].request_index != kNone;
                         at = items[at].next) {
                      run_item<T>(params, items[at], head, is_long ? kLongRows : params.config.short_rows,
                                  partials(is_long));
                    }
                  });
  for_each_worker(header.long_merges, [&](bool is_long, int worker, int head) {
    run_merge<T>(params, (is_long ? schedule.long_merges : schedule.short_merges)[worker], head,
                 partials(is_long));
  });

  const float zeros[kMaxDim] = {};
  for (int token = header.tokens; token < params.tokens; ++token) {
    for (int head = 0; head < params.shape.qo_heads; ++head)
      store_row<T>(params, {token, head}, zeros, -INFINITY);
  }
}

}  // namespace

void run_cpu(const RunParams& params) {
  dispatch_float(params.shape.dtype, [&]<class T>() { run<T>(params); });
}

}  // namespace kernrt::attention
