// Attention on the CPU, from the same schedule as on the GPU. A task is one work item of one KV head.
//
// A vector's lanes are rows of the tile, so the softmax needs no step across lanes, and both products
// multiply a vector by a single element of K or V.
#include "kernels/attention/cpu.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numbers>
#include <vector>

#include "kernels/attention/variant.h"
#include "kernels/common/cpu_rows.h"

namespace kernrt::attention {
namespace {

using simd::Floats;
using simd::kLanes;

constexpr int kBlockKeys = 32;
constexpr int kUnroll = 8;  // independent sums, to cover the latency of a multiply-add
constexpr int kMaxDim = kMaxHeadDim, kMaxKeyDim = kMaxDim + Tails::kMaxDim;

// The code outside simd::vectorised takes a vector's alignment to be 16, and the code inside it 32.
struct alignas(sizeof(Floats)) RowGroup {
  Floats q[kMaxKeyDim], sums[kMaxDim];
  Floats peak, mass;  // the greatest score so far, and the sum of exp(score - peak)
  Floats factor, slope;
  simd::Ints token, position, key_begin, key_end, mask_origin;
  Query queries[kLanes];
  Heads heads[kLanes];
};

struct KeyBlock {
  float k[kBlockKeys][kMaxKeyDim], v[kBlockKeys][kMaxDim];
  int32_t positions[kBlockKeys];
};

template <class From, class To>
void convert_row(const From* source, To* target, int dim) {
  for (int d = 0; d < dim; d += kLanes) simd::store(target + d, simd::load(source + d));
}

void load_row(const void* source, DType dtype, float* target, int dim) {
  dispatch_stored(dtype, [&]<class T>() { convert_row(static_cast<const T*>(source), target, dim); });
}

class Rotator {
 public:
  explicit Rotator(const RunParams& params) : pairs_(params.shape.rotates ? params.shape.head_dim / 2 : 0) {
    for (int pair = 0; pair < pairs_; ++pair) frequencies_[pair] = params.rope.frequency(pair);
  }

  void turn(float* row, int32_t position) const {
    for (int pair = 0; pair < pairs_; ++pair) {
      const auto angle =
          static_cast<float>(Rope::phase(position, frequencies_[pair]) * (std::numbers::pi * 0x1p-31));
      const float cosine = std::cos(angle), sine = std::sin(angle), a = row[pair], b = row[pairs_ + pair];
      row[pair] = a * cosine - b * sine;
      row[pairs_ + pair] = b * cosine + a * sine;
    }
  }

 private:
  int pairs_;
  uint64_t frequencies_[kMaxDim / 2];
};

// Keys that the request does not own become zeros.
class KeyReader {
 public:
  KeyReader(const RunParams& params, const Tails& tails, const Request& request, int head,
            const Rotator& rotator)
      : params_(params), tails_(tails), rotator_(rotator), head_(head), first_key_(request.first_key) {
    const TokenView view = params.view_of(request, 0);
    first_block_ = view.first_block;
    origin_ = params.table.origin_of(request, params.shape.sparse ? view.kv_len : request.kv_len);
  }

  void load(int first, int count, KeyBlock& block) const {
    const Shape& shape = params_.shape;
    for (int key = 0; key < round_up(count, kUnroll); ++key) {
      if (key >= count || first + key < first_key_) {
        block.positions[key] = 0;
        std::fill_n(block.k[key], shape.head_dim, 0.f);
        std::fill_n(block.v[key], shape.head_dim_v, 0.f);
        continue;
      }
      const int32_t position = block.positions[key] = params_.position_of(first + key, first_block_);
      const KeyPlace place = params_.table.place_of(origin_, position);
      const int lead = shape.head_dim - tails_.dim;
      load_row(params_.k.at(place, head_), shape.kv_dtype, block.k[key], lead);
      if (tails_.dim > 0)
        load_row(tails_.k.at(place, head_), shape.kv_dtype, block.k[key] + lead, tails_.dim);
      load_row(params_.v.at(place, head_), shape.kv_dtype, block.v[key], shape.head_dim_v);
      rotator_.turn(block.k[key], position);
    }
  }

 private:
  const RunParams& params_;
  const Tails& tails_;
  const Rotator& rotator_;
  int head_, first_key_, first_block_;
  int64_t origin_;
};

Floats score_of(const RunParams& params, const RowGroup& rows, Floats dots, int32_t key, int32_t position) {
  const Scoring& scoring = params.scoring;
  Floats scores = dots * rows.factor;
  for (int lane = 0; scoring.soft_cap > 0 && lane < kLanes; ++lane)
    scores[lane] = scoring.soft_cap * std::tanh(scores[lane] / scoring.soft_cap);
  if (scoring.alibi) scores += rows.slope * __builtin_convertvector(position - rows.position, Floats);
  simd::Ints sees = (key >= rows.key_begin) & (key < rows.key_end);
  for (int lane = 0; params.mask && lane < kLanes; ++lane) {
    if (sees[lane] && params.mask.hides(rows.token[lane], position - rows.mask_origin[lane])) sees[lane] = 0;
  }
  for (int lane = 0; Variant::kChangesScores && lane < kLanes; ++lane) {
    if (sees[lane])
      scores[lane] = varied_score(params, scores[lane], rows.queries[lane], rows.heads[lane], position);
  }
  return sees ? scores : kHidden;
}

// Turns scores into weights, and returns the factor for the earlier sums.
Floats weigh(Floats* scores, int count, RowGroup& rows) {
  Floats peak = rows.peak;
  for (int key = 0; key < count; ++key) peak = simd::max(peak, scores[key]);
  const Floats base = peak == -INFINITY ? 0.f : peak;
  const Floats decay = simd::exp(rows.peak - base);
  Floats mass{};
  for (int key = 0; key < count; ++key) mass += scores[key] = simd::exp(scores[key] - base);
  rows.peak = peak;
  rows.mass = rows.mass * decay + mass;
  return decay;
}

void attend(const RunParams& params, const KeyBlock& block, int first, int count, RowGroup& rows) {
  const Shape& shape = params.shape;
  Floats scores[kBlockKeys];
  for (int key = 0; key < count; key += kUnroll) {
    Floats dots[kUnroll] = {};
    for (int d = 0; d < shape.head_dim; ++d) {
      for (int i = 0; i < kUnroll; ++i) dots[i] += rows.q[d] * block.k[key + i][d];
    }
    for (int i = 0; i < kUnroll; ++i) scores[key + i] = dots[i];
  }
  for (int key = 0; key < count; ++key)
    scores[key] = score_of(params, rows, scores[key], first + key, block.positions[key]);

  const Floats decay = Variant::kHasSoftmax ? weigh(scores, count, rows) : simd::splat(1.f);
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

// For a normalised row that has seen all its keys.
template <class T>
void finish_row(const RunParams& params, RunParams::QueryPlace place, float* values, float lse) {
  const Scoring& scoring = params.scoring;
  if (params.adjusts_rows) {
    RowEnd end{scoring.v_scale[params.group.quotient(place.head)], lse * kLog2E};
    if (scoring.sinks)
      end.add_sink(read_float(scoring.sinks, place.head * scoring.sink_stride, scoring.sink_dtype));
    for (int d = 0; d < params.shape.head_dim_v; ++d) values[d] *= end.factor;
    lse = end.lse_log2 * kLn2;
  }
  for (int d = 0; Variant::kChangesOutput && d < params.shape.head_dim_v; ++d)
    values[d] = varied_output(params, values[d], place, d);
  store_row<T>(params, place, values, lse);
}

void load_query(const RunParams& params, const Tails& tails, const WorkItem& item, int head, int row,
                const Rotator& rotator, RowGroup& group) {
  const Shape& shape = params.shape;
  const auto place = params.query_of(item.request.q_begin, head, item.row_begin + row);
  const int32_t token = place.token - item.request.q_begin;
  const TokenView view = limited_view(params, item.request, token);
  const int lane = row % kLanes;
  const int lead = shape.head_dim - tails.dim;
  float values[kMaxKeyDim];
  dispatch_stored(shape.q_dtype, [&]<class T>() {
    convert_row(params.q.at<T>(place.token, place.head), values, lead);
    if (tails.dim > 0) convert_row(tails.q.at<T>(place.token, place.head), values + lead, tails.dim);
  });
  rotator.turn(values, view.position);
  for (int d = 0; d < shape.head_dim; ++d) group.q[d][lane] = values[d];
  const KeyRange keys = params.keys_within(item, view);
  group.factor[lane] = params.scoring.factor(place.head, head);
  group.slope[lane] = params.scoring.alibi ? params.scoring.slope(place.head) : 0.f;
  group.token[lane] = place.token;
  group.position[lane] = view.position;
  group.key_begin[lane] = keys.begin;
  group.key_end[lane] = keys.end;
  group.mask_origin[lane] = view.kv_len - params.mask.width;
  group.queries[lane] = query_at(item.request, token, view);
  group.heads[lane] = {place.head, head};
}

bool sees_any(const RowGroup& rows, int first, int count) {
  const simd::Ints sees = (rows.key_begin < first + count) & (rows.key_end > first);
  for (int lane = 0; lane < kLanes; ++lane) {
    if (sees[lane]) return true;
  }
  return false;
}

template <class T>
void run_item(const RunParams& params, const Tails& tails, const WorkItem& item, int slot_head, int most_rows,
              const Partials& partials) {
  const int head = item.head + slot_head, dim = params.shape.head_dim_v,
            rows = tile_rows(item, params.group.value(), most_rows);
  const Rotator rotator(params);
  std::vector<RowGroup> groups(ceil_div(rows, kLanes));
  // Without a softmax these stay, so that rows are not normalised and their pieces add up.
  for (RowGroup& group : groups) {
    group.peak = simd::splat(Variant::kHasSoftmax ? -INFINITY : 0.f);
    group.mass = simd::splat(Variant::kHasSoftmax ? 0.f : 1.f);
  }
  for (int row = 0; row < rows; ++row)
    load_query(params, tails, item, head, row, rotator, groups[row / kLanes]);

  const KeyReader reader(params, tails, item.request, head, rotator);
  // Too large for the stack of every thread that may call.
  const auto block = std::make_unique_for_overwrite<KeyBlock>();
  for (int first = item.key_begin; first < item.key_end; first += kBlockKeys) {
    const int count = lesser(kBlockKeys, item.key_end - first);
    auto needs_block = [&](const RowGroup& group) { return sees_any(group, first, count); };
    if (Variant::kLimitsKeys && std::ranges::none_of(groups, needs_block)) continue;
    reader.load(first, count, *block);
    for (RowGroup& group : groups) attend(params, *block, first, count, group);
  }

  float values[kMaxDim];
  for (int row = 0; row < rows; ++row) {
    const RowGroup& group = groups[row / kLanes];
    const float mass = group.mass[row % kLanes], lse = group.peak[row % kLanes] + std::log(mass);
    for (int d = 0; d < dim; ++d) values[d] = mass == 0 ? 0 : group.sums[d][row % kLanes] / mass;
    if (item.slot == kNone) {
      finish_row<T>(params, params.query_of(item.request.q_begin, head, item.row_begin + row), values, lse);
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
    for (int d = 0; Variant::kHasSoftmax && d < dim && mass != 0; ++d) values[d] /= mass;
    finish_row<T>(params, params.query_of(job.q_begin, head, job.row_begin + row), values,
                  (peak + std::log2(mass)) * kLn2);
  }
}

template <class T>
void run(const RunParams& params, const Tails& tails) {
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
                    for (int at = worker; at != kNone && !items[at].is_idle(); at = items[at].next) {
                      run_item<T>(params, tails, items[at], head,
                                  is_long ? kLongRows : params.config.short_rows, partials(is_long));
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

void run_cpu(const RunParams& params, const Tails& tails) {
  dispatch_output</*kOnGpu=*/false>(params.shape.dtype, [&]<class T>() { run<T>(params, tails); });
}

void run_cpu(const KernelParams& params) { run_cpu(params, Tails{}); }

}  // namespace kernrt::attention
