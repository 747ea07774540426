// Runs the planner's code on the host as a GPU might: in any order, on dirty memory that a sanitizer guards.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "kernels/attention/planner.h"
#include "tests/native/random_batches.h"

namespace kernrt::attention::test {

// A GPU's threads run a for_each in any order.
struct AnyOrderTeam : SerialTeam {
  bool backward = one_in(2);

  template <class Body>
  void for_each(int32_t count, Body body) {
    SerialTeam::for_each(count, [&](int32_t at) { body(backward ? count - 1 - at : at); });
  }
};

inline uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// Each array is an allocation of its own and of its exact size, so that the sanitizer sees both its ends.
class Memory {
 public:
  template <class T>
  T* dirty(int64_t count) {
    const size_t bytes = count * sizeof(T);
    // The sanitizer lets the first byte of an empty allocation be used.
    char* block = blocks_.emplace_back(new char[bytes > 0 ? bytes : 16]).get();
    return static_cast<T*>(std::memset(bytes > 0 ? block : block + 16, dirt_, bytes));
  }

  // Of either width where the values allow, and not always contiguous.
  IndexArray indices(const std::vector<int64_t>& values) {
    const bool fits =
        std::ranges::all_of(values, [](int64_t value) { return std::in_range<int32_t>(value); });
    return fits && one_in(2) ? strided<int32_t>(values) : strided<int64_t>(values);
  }

  Schedule schedule(const Shape& shape, const Config& config) {
    Schedule schedule(nullptr, shape, config, generator());
    const uintptr_t end = address_of(schedule.first_tasks) + shape.batch * sizeof(int32_t);
    separate(schedule.header, address_of(schedule.short_items));
    separate(schedule.short_items, address_of(schedule.short_merges));
    separate(schedule.short_merges, address_of(schedule.long_items));
    separate(schedule.long_items, address_of(schedule.long_merges));
    separate(schedule.long_merges, address_of(schedule.short_spans));
    separate(schedule.short_spans, address_of(schedule.long_spans));
    separate(schedule.long_spans, address_of(schedule.takers));
    separate(schedule.takers, address_of(schedule.requests));
    separate(schedule.requests, address_of(schedule.first_tasks));
    separate(schedule.first_tasks, end);
    return schedule;
  }

  // Without a configuration or a schedule.
  PlanParams given(const Batch& batch) {
    const Shape& shape = batch.shape;
    PlanParams params{.shape = shape, .batch = batch.size()};
    const bool fills_bounds = batch.size() == 1 && batch.kv_lens[0] == shape.max_kv_len &&
                              batch.qo_indptr[0] == 0 && batch.qo_indptr[1] == shape.max_tokens;
    if (fills_bounds && one_in(2)) return params;
    params.kv_lens = indices(batch.kv_lens);
    bool one_each = true;
    for (int32_t index = 0; index <= batch.size(); ++index) one_each &= batch.qo_indptr[index] == index;
    if (!one_each || one_in(2)) params.qo_indptr = indices(batch.qo_indptr);
    return params;
  }

 private:
  template <class T>
  IndexArray strided(const std::vector<int64_t>& values) {
    const int64_t stride = one_of({1, 1, 3}), count = std::ssize(values);
    T* data = dirty<T>(greater<int64_t>(0, (count - 1) * stride + 1));
    for (int64_t at = 0; at < count; ++at) data[at * stride] = static_cast<T>(values[at]);
    return {data, stride, sizeof(T) == sizeof(int64_t)};
  }

  template <class T>
  void separate(T*& array, uintptr_t end) {
    EXPECT(address_of(array) % alignof(T) == 0 && address_of(array) <= end);
    array = dirty<T>((end - address_of(array)) / sizeof(T));
  }

  int dirt_ = one_of({0x7f, 0x7f, 0x80, 0xff, 0x01});
  std::vector<std::unique_ptr<char[]>> blocks_;
};

}  // namespace kernrt::attention::test
