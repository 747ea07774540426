// How the CPU's kernels multiply. A vector's lanes are 32-bit words, each with one or two values of the
// depth.
//
// `Isa` is an instruction set's struct; cpu_baseline.cc has the plainest. Its file includes this after
// turning the instructions on. So all code here must be a template of it, lest the linker share a copy
// between sets.
#pragma once

#include "kernels/gemm/cpu_vectors.h"

namespace kernrt::gemm {

template <class Isa, class Vector = typename Isa::Words>
Vector read_vector(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Isa>
typename Isa::Words lane_index() {
  static constexpr uint32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read_vector<Isa>(kIndices);
}

// Either format fits in fp16's fields.
template <class Isa>
class Fp8ToFloats {
 public:
  Fp8ToFloats() = default;
  explicit Fp8ToFloats(Element element)
      : shift_(element == Element::kE4M3 ? 7 : 8),
        spare_bit_(element == Element::kE4M3 ? 0x4000 : 0),
        factor_(element == Element::kE4M3 ? 256.f : 1.f) {}

  typename Isa::Words operator()(const Fp8* source) const {
    const auto bits = (Isa::sign_extend(source) << shift_) & static_cast<uint16_t>(~spare_bit_);
    // Only E4M3's NaN carries into the top bit of the exponent.
    return typename Isa::Words(Isa::from_half(bits | ((bits + 0x80) & spare_bit_)) * factor_);
  }

 private:
  int shift_;
  uint16_t spare_bit_;
  float factor_;
};

// One fp32 a word.
template <class Instructions>
struct FloatMath {
  using Isa = Instructions;
  using Words = typename Isa::Words;
  using Floats = typename Isa::Floats;
  using Shorts = typename Isa::Shorts;
  using Sum = Floats;
  using Fp8Decoder = Fp8ToFloats<Isa>;
  static constexpr int kPerWord = 1, kPerVector = Isa::kLanes;

  static Sum multiply_add(Words a, Words b, Sum sum) { return Isa::fma(Floats(a), Floats(b), sum); }

  static Words load(const float* source) { return read_vector<Isa, Words>(source); }
  static Words load(const Half* source) { return Words(Isa::from_half(read_vector<Isa, Shorts>(source))); }
  static Words load(const BFloat16* source) { return Isa::widen(read_vector<Isa, Shorts>(source)) << 16; }

  // The weight that each 4-bit value stands for.
  struct Table {
    Floats parts[16 / Isa::kLanes];
  };

  template <class T>
  static Table table_of(T scale, int zero) {
    const Shorts bits = Shorts{} + scale.bits;
    const Floats scales = std::is_same_v<T, Half> ? Isa::from_half(bits) : Floats(Isa::widen(bits) << 16);
    const Floats values = __builtin_convertvector(typename Isa::Ints(lane_index<Isa>()), Floats);
    Table table;
    for (int part = 0; part < 16 / Isa::kLanes; ++part)
      table.parts[part] = rounded<T>((values + static_cast<float>(part * Isa::kLanes - zero)) * scales);
    return table;
  }

  // A run is eight 16-bit halves, and its value i is in half i % 8, from bit 4 * (i / 8).
  static Words look_up(const Table& table, const uint16_t* run, int first) {
    const Words halves = Isa::widen(Isa::repeat_eight(run, first % 8));
    return Words(Isa::look_up(table.parts, halves >> (lane_index<Isa>() / 8 * 4 + first / 8 * 4)));
  }

 private:
  // As a store would round and saturate them.
  template <class T>
  static Floats rounded(Floats values) {
    constexpr float kLargest = std::is_same_v<T, Half> ? 65504.f : 0x1.fep127f;
    values = values > kLargest ? kLargest : values;
    values = values < -kLargest ? -kLargest : values;
    if constexpr (std::is_same_v<T, Half>) return Isa::from_half(Isa::to_half(values));
    // A NaN here has no low bits to carry.
    const Words bits = Words(values);
    return Floats((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
  }
};

// Two int16 a word. Sums wrap.
template <class Instructions>
struct IntegerMath {
  using Isa = Instructions;
  using Words = typename Isa::Words;
  using Sum = Words;
  static constexpr int kPerWord = 2, kPerVector = 2 * Isa::kLanes;

  static Sum multiply_add(Words a, Words b, Sum sum) { return sum + Isa::multiply_pairs(a, b); }
  static Words load(const int8_t* source) { return Isa::sign_extend_pairs(source); }
};

template <class Math, class T>
struct Decoder {
  Decoder() = default;
  explicit Decoder(Element) {}
  typename Math::Words operator()(const T* source) const { return Math::load(source); }
};

template <class Math>
struct Decoder<Math, Fp8> : Math::Fp8Decoder {
  Decoder() = default;
  explicit Decoder(Element element) : Math::Fp8Decoder(element) {}
};

// One line of an operand, as a Math's vectors.
template <class Math, class T>
class Line {
 public:
  using Words = typename Math::Words;
  static constexpr bool kHasGroups = false;

  Line() = default;
  Line(const Params&, const Operand& operand, int64_t matrix, int64_t line)
      : start_(reinterpret_cast<const T*>(line_at(operand, matrix, line))), decode_(operand.element) {}

  const void* address(int64_t at) const { return start_ + at; }
  Words read(int64_t at) const { return decode_(start_ + at); }

  // Fewer values than a vector has, and then zeros.
  Words read(int64_t at, int64_t count) const {
    T padded[Math::kPerVector] = {};
    std::memcpy(padded, start_ + at, count * sizeof(T));
    return decode_(padded);
  }

 private:
  const T* start_;
  Decoder<Math, T> decode_;
};

// Its depth and its groups are whole vectors.
template <class Math, class T>
class Line<Math, Int4<T>> {
 public:
  static constexpr bool kHasGroups = true;

  Line() = default;
  Line(const Params& params, const Operand& operand, int64_t matrix, int64_t line)
      : start_(reinterpret_cast<const uint16_t*>(line_at(operand, matrix, line))),
        scales_(static_cast<const T*>(params.weight_scale.data) + params.weight_scale.offset(matrix, line)),
        zeros_(static_cast<const int8_t*>(params.weight_zero.data)) {
    if (zeros_) zeros_ += params.weight_zero.offset(matrix, line);
  }

  void enter_group(const Params& params, int64_t group) {
    table_ = Math::table_of(scales_[group * params.weight_scale.block_stride],
                            zeros_ ? zeros_[group * params.weight_zero.block_stride] : kDefaultZeroPoint);
  }

  const uint16_t* address(uint64_t at) const { return start_ + at / kInt4Run * 8; }
  typename Math::Words read(uint64_t at) const { return Math::look_up(table_, address(at), at % kInt4Run); }

 private:
  const uint16_t* start_;
  const T* scales_;
  const int8_t* zeros_;
  typename Math::Table table_;
};

}  // namespace kernrt::gemm
