// Checks the quantisers' host arithmetic: their launches, the sweep over a tensor, and the computed scale.
#include <vector>

#include "kernels/quantize/config.h"
#include "kernels/quantize/sweep.h"
#include "tests/native/expect.h"

using namespace kernrt;
using namespace kernrt::quantize;

constexpr Gpu kH100{.arch = 90, .sm_count = 132};

void expect_sound(const Config& config, const RowShape& shape, const Target& target) {
  const RowTiling& tiling = config.launch.tiling;
  const int held = config.launch.held_packs;
  const Teams& teams = config.teams;
  const int threads = tiling.lanes * tiling.rows_per_cta;
  EXPECT(threads > 0 && threads <= kMaxRowLanes && threads % 32 == 0);
  EXPECT(tiling.lanes % 32 == 0 || 32 % tiling.lanes == 0);
  const int64_t rows = int64_t{tiling.rows_per_cta} * tiling.grid_y * tiling.grid_z;
  EXPECT(rows >= shape.rows && (rows > 0 || target.scaling != Scaling::kPerTensor) && tiling.tiles > 0);

  if (target.scaling == Scaling::kPerRow) {
    EXPECT(tiling.tiles == 1 && teams.lanes == tiling.lanes && teams.runs == 1);
  } else if (held == 0 || target.scaling == Scaling::kPerGroup) {
    EXPECT(32 % teams.lanes == 0 && tiling.lanes % teams.lanes == 0);
  }
  EXPECT(teams.runs * teams.run_size >= shape.width);
  if (target.scaling == Scaling::kPerGroup) EXPECT(teams.runs == ceil_div(shape.width, target.group_size));
  if (held == 0) return;
  const int64_t columns = int64_t{tiling.tiles} * tiling.lanes * held * shape.pack();
  EXPECT((held == 2 || held == 4) && shape.aligned && columns >= shape.width && 2 * columns < INT32_MAX);
  EXPECT(target.scaling != Scaling::kPerGroup || target.group_size == teams.lanes * shape.pack());
}

void check_launches(const RowShape& shape) {
  std::vector<Target> targets;
  for (Scaling scaling : {Scaling::kGiven, Scaling::kPerTensor, Scaling::kPerRow})
    targets.push_back({.scaling = scaling});
  for (int64_t size : {1, 4, 7, 8, 24, 32, 100, 128, 256, 512, 4096}) {
    if (size < shape.width) targets.push_back({.scaling = Scaling::kPerGroup, .group_size = size});
  }
  for (const Target& target : targets) {
    expect_sound(choose(shape, target, kH100), shape, target);
    if (target.scaling == Scaling::kPerTensor) continue;
    const Config config = choose_for_norm(shape, target, kH100);
    expect_sound(config, shape, target);
    EXPECT(config.launch.tiling.tiles == 1);
    EXPECT(config.launch.tiling.lanes ==
           norm::choose({1, shape.width, shape.dtype, false}, kH100).tiling.lanes);
  }
}

void check_sweep(const RowShape& shape) {
  const Sweep sweep(shape);
  const int64_t items = shape.width / pack_size(shape.dtype, shape.aligned);
  std::vector<int> visits(shape.rows * items);
  for (int thread = 0; thread < sweep.threads(); ++thread) {
    for (Sweep::Place place = sweep.start(thread); sweep.has(place); place = sweep.next(place)) {
      EXPECT(place.item >= 0 && place.item < items);
      ++visits.at(place.row * items + place.item);
    }
  }
  for (int count : visits) EXPECT(count == 1);
}

// One binade stands for all.
void check_scales(Range range) {
  for (float magnitude = 1; magnitude < 2; magnitude += 0x1p-23f) {
    EXPECT(range.scale_for(magnitude) == magnitude / range.largest);
  }
}

int main() {
  for (int32_t rows : {0, 1, 3, 64, 8192, 20'000'003}) {
    for (int64_t width : {0, 1, 8, 24, 111, 136, 264, 2880, 4104, 14336, 32776, 1 << 20, 1 << 29, 1 << 30}) {
      for (DType dtype : {DType::kFloat32, DType::kBFloat16}) {
        for (bool aligned : {false, true}) {
          const RowShape shape{rows, width, dtype, aligned};
          if (aligned && width % shape.pack() != 0) continue;
          check_launches(shape);
          if (rows * width <= 1 << 21) check_sweep(shape);
        }
      }
    }
  }
  for (Format format : {Format::kE4M3, Format::kE5M2, Format::kInt8}) check_scales(range_of(format));

  const Target groups{.scaling = Scaling::kPerGroup, .group_size = 128};
  EXPECT(choose({8192, 14336, DType::kBFloat16, true}, groups, kH100).launch.held_packs == 4);
  EXPECT(choose({64, 14336, DType::kBFloat16, true}, groups, kH100).launch.tiling.tiles > 2);
  EXPECT(choose_for_norm({64, 2880, DType::kBFloat16, true}, groups, kH100).launch.held_packs == 2);
}
