// The CPU's arithmetic for one token.
#pragma once

#include <numbers>
#include <vector>

#include "kernels/common/cpu_rows.h"
#include "kernels/rope/params.h"

namespace kernrt::rope {

// Empty where a table gives the angles.
inline std::vector<double> list_frequencies(const Angles& angles) {
  std::vector<double> frequencies(angles.table.data == nullptr ? angles.pairs : 0);
  for (int pair = 0; pair < std::ssize(frequencies); ++pair) frequencies[pair] = angles.frequencies[pair];
  return frequencies;
}

// One token's rotation: channel c becomes cosines[c] * itself + sines[c] * its partner.
struct Rotation {
  float cosines[2 * kMaxPairs], sines[2 * kMaxPairs];

  Rotation(const Angles& angles, const std::vector<double>& frequencies, int64_t position) {
    const int pairs = angles.pairs;
    const Table& table = angles.table;
    for (int pair = 0; pair < pairs; ++pair) {
      float cosine, sine;
      if (table.data != nullptr) {
        cosine = read_float(table.data, position * table.stride + pair, table.dtype);
        sine = read_float(table.data, position * table.stride + pairs + pair, table.dtype);
      } else {
        const float angle = reduced_angle(position, frequencies[pair]) * (2 * std::numbers::pi_v<float>);
        cosine = std::cos(angle);
        sine = std::sin(angle);
      }
      const int first = angles.interleave ? 2 * pair : pair, second = first + (angles.interleave ? 1 : pairs);
      cosines[first] = cosines[second] = cosine;
      sines[first] = -sine;
      sines[second] = sine;
    }
  }

  template <class T>
  void rotate(T* head, const Angles& angles) const {
    angles.interleave ? rotate_neighbours(head, angles.pairs) : rotate_halves(head, angles.pairs);
  }

 private:
  template <class T>
  void store_rotated(T* head, int64_t start, int count, simd::Floats values, simd::Floats partners) const {
    simd::store(head + start,
                values * simd::load(cosines + start, count) + partners * simd::load(sines + start, count),
                count);
  }

  template <class T>
  void rotate_halves(T* head, int pairs) const {
    simd::for_each_vector(pairs, [&](int64_t start, int count) {
      const simd::Floats low = simd::load(head + start, count),
                         high = simd::load(head + pairs + start, count);
      store_rotated(head, start, count, low, high);
      store_rotated(head, pairs + start, count, high, low);
    });
  }

  template <class T>
  void rotate_neighbours(T* head, int pairs) const {
    simd::for_each_vector(2 * pairs, [&](int64_t start, int count) {
      const simd::Floats values = simd::load(head + start, count);
      store_rotated(head, start, count, values,
                    __builtin_shufflevector(values, values, 1, 0, 3, 2, 5, 4, 7, 6));
    });
  }
};

}  // namespace kernrt::rope
