// The two kernels behind every norm, gated activation and quantiser. A Source turns a row into fp32 values,
// and a Sink stores them, so a fusion is one op's source with another's sink.
//
// hold_rows reads each element once and keeps it in registers. stream_rows takes the rows that are too wide
// or not aligned, and reads them again for each pass. In both, lane l of a row visits packs l, l + lanes, ...
// in order, so the choice between them changes no bit of a sum.
//
// A source and a sink are each made from their `Params` and a row's number. A source has:
//   prefetch(column)              before the predecessor has finished
//   load(span) -> Input           the row's own data, as stored
//   load_weights(span)            the data that rows share
//   measure(for_each, meanwhile)  its sums over the row; meanwhile() starts accesses that the last sum hides
//   update(span, input)           its own writes, once for each element
//   values(input, weights)        the result
// A sink has prefetch(), prepare() for its own loads, and take_held() and take_streamed().
//
// A source or sink that reduces over a row needs the row in one CTA. Threads beyond the last row stay for the
// reductions, as those of an empty row. An element is written only after all that read it have done so.
#pragma once

#include "kernels/common/async_copy.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/common/row_pipeline.h"
#include "kernels/common/row_tiling.cuh"

namespace kernrt {

template <class T>
struct Values {
  float elements[kFullPack<T>];

  template <class Element>
  __device__ __forceinline__ static Values of(const Element& element) {
    Values values;
#pragma unroll
    for (int at = 0; at < kFullPack<T>; ++at) values.elements[at] = element(at);
    return values;
  }

  __device__ __forceinline__ float operator()(int at) const { return elements[at]; }
};

// A span is one thread's columns of a row. Those beyond the row load as zeros and are not stored, so
// arithmetic needs no branch. This one is an aligned pack, wholly inside the row or wholly beyond it.
struct WholeSpan {
  int column;
  bool inside;

  __device__ __forceinline__ bool has(int) const { return inside; }
  __device__ __forceinline__ WholeSpan shifted(int by) const { return {column + by, inside}; }
  // The same elements, where each takes two columns.
  __device__ __forceinline__ WholeSpan doubled() const { return {2 * column, inside}; }

  template <class T>
  __device__ __forceinline__ Pack<T> load(const T* row) const {
    Pack<T> pack{};
    if (inside) pack = Pack<T>::load(row + column);
    return pack;
  }

  template <class T>
  __device__ __forceinline__ void store(T* row, const Pack<T>& pack) const {
    if (inside) pack.store(row + column);
  }
};

// As much of a pack as lies before `end`.
struct PartialSpan {
  int64_t column, end;
  bool aligned;

  __device__ __forceinline__ int count() const { return static_cast<int>(lesser<int64_t>(end - column, 8)); }
  __device__ __forceinline__ bool has(int at) const { return at < count(); }
  __device__ __forceinline__ PartialSpan shifted(int by) const { return {column + by, end, aligned}; }
  __device__ __forceinline__ PartialSpan doubled() const { return {2 * column, 2 * end, aligned}; }

  template <class T>
  __device__ __forceinline__ Pack<T> load(const T* row) const {
    return Pack<T>::load_up_to(row + column, count(), aligned);
  }

  template <class T>
  __device__ __forceinline__ void store(T* row, const Pack<T>& pack) const {
    pack.store_up_to(row + column, count(), aligned);
  }
};

// Calls `body(span)` for the packs of the columns [begin, end) that fall to one of `lanes`.
template <class T, class Body>
__device__ __forceinline__ void for_each_span(int64_t begin, int64_t end, bool aligned, int64_t lane,
                                              int64_t lanes, const Body& body) {
#pragma unroll 1
  for (int64_t column = begin + lane * kFullPack<T>; column < end; column += lanes * kFullPack<T>) {
    body(PartialSpan{column, end, aligned});
  }
}

// The packs that a thread holds.
template <class T, int kPacks>
struct HeldSpans {
  int width;

  __device__ __forceinline__ WholeSpan operator[](int pack) const {
    const int column = ((blockIdx.x * kPacks + pack) * blockDim.x + threadIdx.x) * kFullPack<T>;
    return {column, column < width};
  }

  // Calls `body(pack, span)` for each.
  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) body(pack, (*this)[pack]);
  }
};

// For a source that holds no weights, takes no sums or writes nothing.
struct SourceDefaults {
  struct Weights {};

  template <class Span>
  __device__ __forceinline__ Weights load_weights(Span) const {
    return {};
  }

  template <class ForEach, class Meanwhile>
  __device__ __forceinline__ void measure(const ForEach&, const Meanwhile&) {}

  template <class Span, class Input>
  __device__ __forceinline__ void update(Span, const Input&) const {}
};

// The sink that rounds to the input's dtype.
template <class T>
struct Store {
  using Params = Rows;
  // In bytes of a thread's registers. Weights that need more load as they are used.
  static constexpr int kRoomForWeights = 64;
  T* out;

  __device__ __forceinline__ Store(const Rows& rows, uint32_t row, bool) : out(rows.at<T>(row)) {}

  __device__ __forceinline__ void prefetch() const {}
  __device__ __forceinline__ void prepare() const {}

  template <int kPacks, class ValuesOf>
  __device__ __forceinline__ void take_held(HeldSpans<T, kPacks> spans, const ValuesOf& values_of) const {
    spans.for_each([&](int pack, WholeSpan span) { span.store(out, Pack<T>::of(values_of(pack))); });
  }

  template <class Peek, class Take>
  __device__ __forceinline__ void take_streamed(int64_t width, bool aligned, const Peek&,
                                                const Take& take) const {
    for_each_span<T>(0, width, aligned, this_item(), int64_t{gridDim.x} * blockDim.x,
                     [&](PartialSpan span) { span.store(out, Pack<T>::of(take(span))); });
  }
};

// The fewer packs a thread holds, the more threads an SM needs to keep enough loads in flight. The widest CTA
// leaves each 64 registers.
template <int kPacks>
inline constexpr int kMostRegisters = kPacks == 1   ? 32
                                      : kPacks == 2 ? 48
                                                    : 64;

template <class Source, class Sink, int kPacks>
__global__ void __maxnreg__(kMostRegisters<kPacks>)
    hold_rows(RowShape shape, uint32_t early_rows, bool releases_early,
              const __grid_constant__ typename Source::Params from,
              const __grid_constant__ typename Sink::Params to) {
  using T = typename Source::Element;
  const uint32_t row = this_row();
  const HeldSpans<T, kPacks> spans{row < shape.rows ? static_cast<int>(shape.width) : 0};
  Source source(from, row);
  Sink sink(to, row, row < shape.rows);
  if (releases_early) let_successor_start();
  // L2 stays coherent with what the predecessor writes later.
  if (row < early_rows && threadIdx.x % (kPrefetchBytes / kPackBytes) == 0) {
    spans.for_each([&](int, WholeSpan span) {
      if (span.inside) source.prefetch(span.column);
    });
    if (row == 0) sink.prefetch();
  }
  wait_for_predecessor();

  constexpr bool kHoldsWeights = kPacks * sizeof(typename Source::Weights) <= Sink::kRoomForWeights;
  typename Source::Input inputs[kPacks];
  typename Source::Weights weights[kPacks] = {};
  spans.for_each([&](int pack, WholeSpan span) { inputs[pack] = source.load(span); });
  sink.prepare();
  source.measure(
      [&](const auto& body) { spans.for_each([&](int pack, WholeSpan span) { body(span, inputs[pack]); }); },
      [&] {
        spans.for_each([&](int pack, WholeSpan span) { source.update(span, inputs[pack]); });
        if (kHoldsWeights)
          spans.for_each([&](int pack, WholeSpan span) { weights[pack] = source.load_weights(span); });
      });
  sink.take_held(spans, [&](int pack) {
    return source.values(inputs[pack], kHoldsWeights ? weights[pack] : source.load_weights(spans[pack]));
  });
}

template <class Source, class Sink>
__global__ void __launch_bounds__(kMaxRowLanes)
    stream_rows(RowShape shape, const __grid_constant__ typename Source::Params from,
                const __grid_constant__ typename Sink::Params to) {
  using T = typename Source::Element;
  const uint32_t row = this_row();
  const int64_t width = row < shape.rows ? shape.width : 0;
  Source source(from, row);
  Sink sink(to, row, row < shape.rows);
  wait_for_predecessor();

  sink.prepare();
  source.measure(
      [&](const auto& body) {
        for_each_span<T>(0, width, shape.aligned, threadIdx.x, blockDim.x,
                         [&](PartialSpan span) { body(span, source.load(span)); });
      },
      [] {});
  const auto peek = [&](PartialSpan span) {
    return source.values(source.load(span), source.load_weights(span));
  };
  const auto take = [&](PartialSpan span) {
    const typename Source::Input input = source.load(span);
    const typename Source::Weights weights = source.load_weights(span);
    source.update(span, input);
    return source.values(input, weights);
  };
  sink.take_streamed(width, shape.aligned, peek, take);
}

// kPacks are the numbers of held packs that `config` may name, other than 0.
template <class Source, class Sink, int... kPacks>
void launch_rows(const RowShape& shape, const RowLaunch& config, const Stream& stream,
                 const typename Source::Params& from, const typename Sink::Params& to) {
  LaunchShape grid = launch_shape(config.tiling);
  if (config.held_packs == 0) return launch<stream_rows<Source, Sink>>(grid, stream, shape, from, to);
  grid.leaves_room = config.leaves_room;
  const uint32_t early_rows = prefetched_rows(config.tiling, stream.gpu);
  const auto launch_if_chosen = [&]<int kHeld>() {
    if (config.held_packs != kHeld) return;
    launch<hold_rows<Source, Sink, kHeld>>(grid, stream, shape, early_rows, config.releases_early, from, to);
  };
  (launch_if_chosen.template operator()<kPacks>(), ...);
}

}  // namespace kernrt
