// Whatever the Hopper kernel is given, its configuration fits the GPU and its tiles cover the result once.
#include <random>
#include <vector>

#include "kernels/gemm/choose_gated.h"
#include "tests/native/expect.h"

using namespace kernrt;
using namespace kernrt::gemm;

namespace {

std::mt19937 random_bits(0);
int pick(int least, int most) { return least + static_cast<int>(random_bits() % (most - least + 1)); }
int pick_size(int most) { return 1 + pick(0, most - 1) / (1 << pick(0, 7)); }

Params random_params() {
  using enum Element;
  constexpr Element kPairs[][2] = {
      {kBFloat16, kBFloat16}, {kE4M3, kE4M3}, {kE5M2, kE4M3}, {kInt8, kInt8}, {kFloat16, kInt4}};
  const Element* pair = kPairs[pick(0, 4)];
  Params params{.x = {.element = pair[0], .line_bytes = 1 << 16},
                .weight = {.element = pair[1], .matrix_bytes = 1 << 30, .line_bytes = 1 << 16},
                .tokens = pick_size(5000),
                .columns = 8 * pick_size(1200),
                .depth = 32 * pick_size(500)};
  params.out = {.element = pick(0, 3) ? (is_16bit(pair[0]) ? pair[0] : kBFloat16) : kFloat32,
                .batch_stride = 1 << 30,
                .token_stride = 1 << 16};
  params.blocked = pair[0] == kE4M3 && pick(0, 1);
  params.group_size = 32 * pick(1, 8);
  params.x.transposed = pair[1] == kBFloat16 && pick(0, 3) == 0;
  params.weight.transposed = pair[1] == kBFloat16 && pick(0, 1);
  params.batch_invariant = pick(0, 3) == 0;
  params.next_weight.count = pick(0, 1) << pick(0, 30);
  if (pick(0, 1))
    params.overrides = {
        .tile = pick(0, 5), .width = pick(0, 300), .split = pick(0, 9), .sharing = pick(0, 3)};
  return params;
}

void check_resources(const Params& params, const HopperConfig& config) {
  EXPECT(config.stages >= 2 && config.stages <= kMaxStages);
  EXPECT(config.shared_bytes() <= shared_bytes_of(config.shape));
  EXPECT(config.stages_offset % 1024 == 0 && config.stage_bytes % 1024 == 0);
  EXPECT(config.width % config.token_box == 0 && config.token_box % 8 == 0 &&
         config.width <= config.shape.max_width);
  EXPECT(config.cluster() <= kMaxCluster && config.clusters >= 1 && config.clusters <= config.units);
  EXPECT(config.staged_chunks > 0 || config.clusters == config.units);
  EXPECT(!params.batch_invariant || params.overrides.split > 0 || config.split == 1);
  int steps = 0;
  for (int part = 0; part < config.split; ++part) {
    const Role role(config, part * config.pair);
    EXPECT(role.first_step == steps && role.steps > 0);
    steps += role.steps;
  }
  EXPECT(steps == config.steps);
}

void check_prefetches(const HopperConfig& config) {
  const Prefetches& prefetches = config.prefetches;
  EXPECT(prefetches.own.bytes() > 0 || prefetches.own_rounds == 0);
  EXPECT(prefetches.next.bytes() > 0 || prefetches.next_rounds + prefetches.last_rounds == 0);
}

// Every piece is inside, and any run of them gives each 64th of the bytes its share.
void check_scatter() {
  constexpr int kPiece = Scatter::kPieceBytes, kParts = 64, kShare = 16;
  const std::vector<char> memory(32 << 20);
  EXPECT(Scatter(Bytes{}).bytes() == 0 && Scatter({memory.data(), kPiece - 1}).bytes() == 0);
  for (int round = 0; round < 200; ++round) {
    const char* begin = memory.data() + pick(0, 2 * kPiece);
    const int64_t count = round % 2 ? pick(16 << 20, 30 << 20) : pick(2 * kPiece, 9 * kPiece);
    const Scatter scatter({begin, count});
    EXPECT(scatter.bytes() > count - 2 * kPiece);
    std::vector<int> shares(kParts);
    const uint32_t first = round % 4 == 1 ? -500 : random_bits();
    for (uint32_t index = 0; index < kParts * kShare; ++index) {
      const char* piece = scatter.piece(first + index);
      EXPECT(piece >= begin && piece + kPiece <= begin + count && is_aligned(piece));
      ++shares[(piece - begin) * kParts / count];
    }
    for (int share : shares) EXPECT(round % 2 == 0 || std::abs(share - kShare) <= 3);
  }
}

void check_cover(const Params& params, const HopperConfig& config) {
  const int column_tiles = ceil_div(params.columns, config.shape.columns());
  std::vector<int> counts(int64_t{params.batches} * params.tokens * column_tiles);
  auto count = [&](const Tile& tile) {
    EXPECT(tile.tokens >= 0 && tile.tokens <= config.width &&
           tile.first_token + tile.tokens <= params.tokens);
    auto is_in_boxes = [](LoadedRows rows, int box, int tail) {
      return rows.whole >= 0 && rows.whole % box == 0 &&
             (rows.all == rows.whole || rows.all - rows.whole == tail);
    };
    const LoadedRows tokens = loaded_tokens(params, config, tile),
                     weights = loaded_weights(params, config, tile, config.shape.columns());
    EXPECT(is_in_boxes(tokens, config.token_box, config.token_tail) && tokens.all >= tile.tokens &&
           tokens.all <= config.width);
    EXPECT(params.weight.transposed || is_in_boxes(weights, config.weight_box, config.weight_tail));
    if (tile.first_column >= params.columns) return;
    for (int token = tile.first_token; token < tile.first_token + tile.tokens; ++token)
      ++counts[(tile.batch * params.tokens + token) * column_tiles +
               tile.first_column / config.shape.columns()];
  };
  int units = 0;
  for (int index = 0; index < segment_count(params); ++index) {
    const Segment segment = segment_at(params, index);
    const int token_units = ceil_div(segment.tokens, config.unit_width());
    for (int unit = 0; unit < token_units * config.column_units; ++unit, ++units) {
      for (int member = 0; member < config.pair; ++member) {
        count(params.indptr ? tile_in(config, raster_of<PlainDivisor>(config, segment.tokens, token_units),
                                      segment, unit, member)
                            : dense_tile(params, config, units, member));
      }
    }
  }
  EXPECT(units <= config.units);
  for (int each : counts) EXPECT(each == 1);
}

// A lane must find each gate's up one run further on, and the columns must reach every row of the weights.
void check_gated_rows(const Params& params, bool interleaved) {
  const int run = gate_run(method_of(params));
  auto row_of = [&](int column) { return gated_row(column, run, params.columns, interleaved); };
  for (int pair = 0; pair < params.columns / 2; ++pair) {
    const int column = pair / run * 2 * run + pair % run;
    EXPECT(row_of(column) == (interleaved ? 2 * pair : pair));
    EXPECT(row_of(column + run) == (interleaved ? 2 * pair + 1 : params.columns / 2 + pair));
    // As a tensor map computes it.
    EXPECT(row_of(column + run) == pair % run * row_of(1) + row_of(run) + pair / run * row_of(2 * run));
  }
}

// Gives whether the product could be gated.
bool check_gated(Params params, const Gpu& gpu) {
  const int run = gate_run(method_of(params));
  const Gate gate{.input = {.interleaved = !params.blocked && pick(0, 1)},
                  .result = params.blocked             ? GateResult::kByGroups
                            : is_fp8(params.x.element) ? GateResult::kByGivenScale
                                                       : GateResult::kRounded,
                  .out_stride = 1 << 16};
  params.columns = round_up(params.columns, gated_multiple(method_of(params)));
  params.overrides.split = 0;
  const bool has_kernel =
      params.x.element == Element::kE4M3 || (is_16bit(params.weight.element) && !params.weight.transposed);
  EXPECT(suits_gate(params, gate) ==
         (has_kernel && is_16bit(params.out.element) && params.batches == 1 && !params.x.transposed));
  if (!suits_gate(params, gate)) return false;
  EXPECT(params.blocked || prefers_gate(params, gpu) == (choose(params, gpu).split == 1));

  const HopperConfig config = choose(with_gate_out(params, gate), gpu, true);
  check_resources(params, config);
  check_cover(params, config);
  check_gated_rows(params, gate.input.interleaved);
  EXPECT(config.gated && config.split == 1 && config.staged_chunks > 0);
  EXPECT(config.shape.tokens_are_rows() == params.blocked);
  // A box is whole pairs of runs, or else one run.
  EXPECT((config.weight_box % (2 * run) == 0 || config.weight_box == run) &&
         config.weight_tail % (2 * run) == 0);
  const Staging staging = staging_of(config.shape.method, true);
  EXPECT(params.columns / staging.columns_per_word % 8 == 0);
  const int written_tokens = round_up(lesser(config.width, kChunkTokens), staging.least_tokens);
  EXPECT(config.chunk_bytes >= written_tokens * staging.line_bytes && config.chunk_bytes % 1024 == 0);

  auto is_refused = [&](auto change) {
    Params other = params;
    Gate other_gate = gate;
    change(other, other_gate);
    return !suits_gate(other, other_gate);
  };
  EXPECT(is_refused([&](Params& other, Gate&) { other.columns += run; }));
  EXPECT(is_refused([](Params& other, Gate&) { other.alpha = 2.f; }) ==
         (gate.result != GateResult::kByGivenScale));
  for (GateResult result : {GateResult::kRounded, GateResult::kByGroups, GateResult::kByGivenScale})
    EXPECT(is_refused([&](Params&, Gate& other) { other.result = result; }) == (result != gate.result));
  EXPECT(is_refused([](Params& other, Gate&) { other.batches = 2; }));
  EXPECT(is_refused([](Params& other, Gate&) { other.overrides.split = 2; }));
  EXPECT(is_refused([](Params& other, Gate&) { other.overrides.portable = 1; }));
  EXPECT(is_refused([](Params&, Gate& other) { other.input.interleaved = true; }) == params.blocked);
  EXPECT(is_refused([](Params&, Gate& other) { other.out_stride += 4; }) || params.tokens == 1);
  return true;
}

// Block scales are gated only where tiles of 256 columns keep the SMs busy.
void check_gate_preferences() {
  const int32_t offset = 0;
  auto prefers = [&](int32_t tokens, int32_t columns, int32_t depth) {
    return prefers_gate({.x = {.element = Element::kE4M3},
                         .weight = {.element = Element::kE4M3, .matrix_bytes = 1 << 30},
                         .tokens = tokens,
                         .columns = columns,
                         .depth = depth,
                         .blocked = true,
                         .indptr = {&offset, 1},
                         .groups = 128},
                        {.arch = 90, .sm_count = 132});
  };
  EXPECT(prefers(32768, 1536, 2048));
  EXPECT(!prefers(8, 512, 7168));
}

// A routing's groups overflow a tile that just holds their mean, and a caller's equal groups do not.
void check_room_for_groups() {
  const int32_t offset = 0;
  auto choice_for = [&](int32_t mean, bool is_routed) {
    return best_choice({.x = {.element = Element::kBFloat16},
                        .weight = {.element = Element::kBFloat16, .matrix_bytes = 1 << 30},
                        .tokens = 128 * mean,
                        .columns = 1536,
                        .depth = 2048,
                        .indptr = {&offset, 1},
                        .groups = 128,
                        .likely_tokens = is_routed ? 128 * mean : 0},
                       {.arch = 90, .sm_count = 132});
  };
  EXPECT(choice_for(128, true).width > 128);
  EXPECT(choice_for(256, false).width == 256);
  EXPECT(choice_for(4, true).tile == TileClass::kNarrow128);
}

}  // namespace

int main() {
  check_gate_preferences();
  check_room_for_groups();
  check_scatter();
  int gated_rounds = 0;
  for (int round = 0; round < 6000; ++round) {
    const Gpu gpu{.arch = 90, .sm_count = round % 4 ? 132 : pick(1, 144)};
    Params params = random_params();
    std::vector<int32_t> indptr{pick(0, params.tokens / 8)};
    if (round % 3 == 0 && !params.x.transposed) {
      params.groups = params.matrices = pick_size(200);
      while (std::ssize(indptr) <= params.groups)
        indptr.push_back(lesser(params.tokens, indptr.back() + pick_size(400) - 1));
      params.indptr = {indptr.data(), 1};
    } else {
      params.batches = params.matrices = pick(1, 2);
    }
    EXPECT(suits_hopper(params));
    const HopperConfig config = choose(params, gpu);
    check_resources(params, config);
    check_prefetches(config);
    Params sibling = params;
    sibling.batch_invariant = !params.batch_invariant;
    const Choice remembered = remembered_choice(sibling, gpu), searched = best_choice(sibling, gpu);
    EXPECT(remembered.tile == searched.tile && remembered.width == searched.width &&
           remembered.split == searched.split);
    check_cover(params, config);
    gated_rounds += check_gated(params, gpu);
  }
  EXPECT(gated_rounds > 100);
}
