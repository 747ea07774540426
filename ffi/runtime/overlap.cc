// Two elements lie in one place if some multiples of the strides add up to a certain distance.
#include "ffi/runtime/overlap.h"

#include <algorithm>
#include <cstdlib>

namespace kernrt::ffi {
namespace {

// The sums of 0 to `most` times each term's step.
class Sums {
 public:
  void add(int64_t step, int64_t most) {
    if (step != 0 && most > 0) terms_[count_++] = {std::abs(step), most};
  }

  // The search is hard in general, so it gives up with false. Slices of one array take a few tries.
  bool include(int64_t target) {
    if (target < 0) return false;
    join_terms();
    int tries = 1 << 10;
    return search(count_, target, tries);
  }

 private:
  struct Term {
    int64_t step, most;
    int64_t below;  // the greatest sum of the terms before it
  };

  // Sorts them, and makes one of two whose sums leave no gap.
  void join_terms() {
    std::ranges::sort(terms_, terms_ + count_, {}, &Term::step);
    int kept = 0;
    for (int index = 0; index < count_; ++index) {
      const Term term = terms_[index];
      if (kept == 0) {
        terms_[kept++] = {term.step, term.most, 0};
        continue;
      }
      Term& last = terms_[kept - 1];
      const int64_t reach = last.step * last.most;
      if (term.step <= reach + last.step && term.step % last.step == 0) {
        last.most += term.step / last.step * term.most;
      } else {
        terms_[kept++] = {term.step, term.most, last.below + reach};
      }
    }
    count_ = kept;
  }

  bool search(int count, int64_t target, int& tries) const {
    if (count == 0) return target == 0;
    const Term& term = terms_[count - 1];
    for (int64_t times = lesser(term.most, target / term.step);
         times >= 0 && target - times * term.step <= term.below && tries-- > 0; --times) {
      if (search(count - 1, target - times * term.step, tries)) return true;
    }
    return false;
  }

  // Two arrays of under 2^63 elements each have under 63 axes longer than 1.
  Term terms_[2 * 63];
  int count_ = 0;
};

// Each axis steps over all that the later ones span.
bool is_nested(const Tensor& tensor) {
  int64_t span = 0;
  for (int axis = tensor.ndim() - 1; axis >= 0; --axis) {
    const int64_t step = std::abs(tensor.stride(axis));
    if (tensor.size(axis) > 1 && step <= span) return false;
    span += step * (tensor.size(axis) - 1);
  }
  return true;
}

}  // namespace

bool certainly_overlap(const Tensor& a, const Tensor& b) {
  const int64_t distance = reinterpret_cast<intptr_t>(b.data()) - reinterpret_cast<intptr_t>(a.data());
  const Tensor::Extent first = a.extent(), second = b.extent();
  if (distance + second.begin >= first.end || distance + second.end <= first.begin) return false;
  if (a.numel() == 0 || b.numel() == 0) return false;
  if (distance == 0) return true;
  // Up from a's lowest byte, and down from b's highest.
  Sums sums;
  sums.add(1, a.element_bytes() + b.element_bytes() - 2);
  for (const Tensor* tensor : {&a, &b}) {
    for (int axis = 0; axis < tensor->ndim(); ++axis)
      sums.add(tensor->stride(axis) * tensor->element_bytes(), tensor->size(axis) - 1);
  }
  return sums.include(distance + second.end - 1 - first.begin);
}

bool certainly_overlaps_itself(const Tensor& tensor) {
  if (is_nested(tensor) || tensor.numel() == 0) return false;
  // On the first axis where two elements' indices differ, it is by 1 or more; on later ones, by any amount.
  for (int first = 0; first < tensor.ndim(); ++first) {
    if (tensor.size(first) == 1) continue;
    Sums sums;
    sums.add(tensor.stride(first), tensor.size(first) - 2);
    int64_t target = -std::abs(tensor.stride(first));
    for (int axis = first + 1; axis < tensor.ndim(); ++axis) {
      sums.add(tensor.stride(axis), 2 * (tensor.size(axis) - 1));
      target += std::abs(tensor.stride(axis)) * (tensor.size(axis) - 1);
    }
    if (sums.include(target)) return true;
  }
  return false;
}

}  // namespace kernrt::ffi
