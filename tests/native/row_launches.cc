// Checks that each row op's `choose` gives a legal launch that covers its work.
#include "kernels/activation/config.h"
#include "kernels/cache/config.h"
#include "kernels/merge/config.h"
#include "kernels/norm/config.h"
#include "kernels/pages/config.h"
#include "kernels/rope/config.h"
#include "kernels/sampling/config.h"
#include "tests/native/expect.h"

using namespace kernrt;

constexpr Gpu kH100{.arch = 90, .sm_count = 132}, kSmallGpu{.arch = 86, .sm_count = 20};

void expect_covers(const RowTiling& tiling, int64_t rows, int64_t items, int max_threads) {
  const int threads = tiling.lanes * tiling.rows_per_cta;
  EXPECT(threads > 0 && threads <= max_threads && threads % 32 == 0);
  EXPECT(tiling.lanes % 32 == 0 || 32 % tiling.lanes == 0);
  EXPECT(int64_t{tiling.lanes} * tiling.tiles >= items);
  EXPECT(tiling.grid_y <= 65535 && tiling.grid_z <= 65535);
  const int64_t covered = int64_t{tiling.rows_per_cta} * tiling.grid_y * tiling.grid_z;
  EXPECT(covered >= rows && covered < int64_t{1} << 32);
  EXPECT(covered - rows < int64_t{tiling.rows_per_cta} * tiling.grid_z);
}

void check(int32_t rows, int32_t width, DType dtype, bool aligned, const Gpu& gpu) {
  const int pack = pack_size(dtype, aligned), packs = width / pack;

  const RowLaunch norm = norm::choose({rows, width, dtype, aligned}, gpu);
  expect_covers(norm.tiling, rows, 1, kMaxRowLanes);
  EXPECT(norm.tiling.tiles == 1);
  EXPECT(norm.held_packs == 0 || (aligned && norm.held_packs * norm.tiling.lanes >= packs));
  EXPECT(norm.tiling.lanes == norm::choose({1, width, dtype, false}, kH100).tiling.lanes);

  const RowShape gated{rows, width, dtype, aligned};
  const RowLaunch gate = activation::choose(gated, gpu);
  expect_covers(gate.tiling, rows, ceil_div(gated.packs(), greater(gate.held_packs, 1)), kRowCtaThreads);
  EXPECT(aligned || gate.held_packs == 0);

  const RowTiling merge = merge::choose({rows, width, dtype, aligned}, gpu);
  expect_covers(merge, rows, 1, kRowCtaThreads);
  EXPECT(merge.lanes <= 32 && merge.tiles == 1);

  const int page_ctas = pages::choose(rows, gpu);
  EXPECT((page_ctas > 0) == (rows > 0) && page_ctas <= 2 * gpu.sm_count);

  for (int32_t heads : {1, 8, 71}) {
    for (DType cache_dtype : {dtype, DType::kE4M3}) {
      const cache::Shape shape{rows, heads, width, 2 * width, dtype, cache_dtype, dtype == cache_dtype, pack};
      expect_covers(cache::choose(shape, gpu), rows, heads * 2 * packs, kRowCtaThreads);
    }
    if (width == 0 || width > rope::kMaxPairs) continue;
    const RowTiling rope = rope::choose({rows, heads, 1, width, dtype, aligned}, gpu);
    expect_covers(rope, rows, (heads + 1) * packs, rope::kMaxPairs);
    EXPECT(rope.rows_per_cta == 1 && rope.lanes >= width);
  }

  const sampling::Shape logits{rows, width, dtype, aligned};
  const RowTiling slices = sampling::tile_slices(rows, logits, gpu);
  expect_covers(slices, rows, 32 * logits.slices(), kRowCtaThreads);
  EXPECT(slices.lanes % 32 == 0);
  for (int cluster :
       {sampling::cluster_to_draw({.shape = logits}, gpu), sampling::cluster_to_write(logits, gpu)})
    EXPECT(std::has_single_bit(static_cast<unsigned>(cluster)) && cluster <= (gpu.arch >= 90 ? 8 : 1));
}

void check_model_shapes() {
  EXPECT(norm::choose({64, 4096, DType::kBFloat16, true}, kH100).held_packs == 2);
  EXPECT(norm::choose({64, 32768, DType::kBFloat16, true}, kH100).held_packs == 4);
  EXPECT(norm::choose({262144, 128, DType::kBFloat16, true}, kH100).tiling.rows_per_cta == 32);
  EXPECT(cache::item_size({64, 8, 128, 128, DType::kBFloat16, DType::kBFloat16, true, 16}) == 8);
  EXPECT(cache::item_size({64, 8, 72, 72, DType::kBFloat16, DType::kE4M3, false, 8}) == 8);
  EXPECT(cache::item_size({64, 8, 72, 72, DType::kE4M3, DType::kE4M3, true, 8}) == 8);
  EXPECT(rope::choose({64, 32, 8, 64, DType::kBFloat16, true}, kH100).tiles == 1);
  EXPECT(sampling::cluster_to_draw({.shape = {1, 128256}}, kH100) == 8);
  EXPECT(sampling::cluster_to_draw({.shape = {1, 128256}, .top_k = 50}, kH100) == 1);
  EXPECT(sampling::cluster_to_write({256, 128256, DType::kFloat32}, kH100) == 2);
}

int main() {
  for (int32_t rows : {0, 1, 3, 64, 1000, 65535, 65536, 20'000'003, 2'147'483'647}) {
    for (int32_t width : {0, 1, 8, 24, 111, 128, 264, 1024, 3584, 4104, 16384, 32776, 128256, 1 << 20}) {
      for (DType dtype : {DType::kFloat32, DType::kBFloat16}) {
        for (const Gpu& gpu : {kH100, kSmallGpu}) {
          check(rows, width, dtype, false, gpu);
          if (width % pack_size(dtype, true) == 0) check(rows, width, dtype, true, gpu);
        }
      }
    }
  }
  check_model_shapes();
}
