#include "common/overlap.h"

#include <array>
#include <cstdlib>
#include <numeric>
#include <span>

namespace samebits::check {
namespace {

/// The multiples 0, step, …, count · step.
struct Term {
  i64 step;
  i64 count;

  [[nodiscard]] i64 reach() const { return step * count; }
};

/// The sums that take one multiple from each term. The terms are kept in order of rising step.
class Sums {
 public:
  void add(Term term) {
    if (term.reach() == 0) return;
    std::size_t place = size_++;
    for (; place > 0 && terms_[place - 1].step > term.step; --place) terms_[place] = terms_[place - 1];
    terms_[place] = term;
  }

  [[nodiscard]] std::span<const Term> terms() const { return {terms_.data(), size_}; }

  [[nodiscard]] bool may_contain(i64 target) {
    merge();
    int budget = 1 << 20;
    return search(terms(), target, budget);
  }

 private:
  /// Joins a term to a finer one that fills its gaps. This leaves the sums as they are, and spares the search a loop.
  void merge() {
    std::size_t kept = 0;
    for (const Term term : terms()) {
      std::size_t i = 0;
      while (i < kept && (term.step % terms_[i].step != 0 || term.step > terms_[i].reach() + terms_[i].step)) ++i;
      if (i < kept) {
        terms_[i].count += term.reach() / terms_[i].step;
      } else {
        terms_[kept++] = term;
      }
    }
    size_ = kept;
  }

  /// Tries each multiple of the coarsest term that leaves the others a target within their reach.
  static bool search(std::span<const Term> terms, i64 target, int& budget) {  // NOLINT(misc-no-recursion)
    if (terms.empty()) return target == 0;
    const Term coarsest = terms.back();
    const std::span<const Term> others = terms.first(terms.size() - 1);
    i64 reach = 0;
    i64 divisor = coarsest.step;
    for (const Term term : others) {
      reach += term.reach();
      divisor = std::gcd(divisor, term.step);
    }
    if (target < 0 || target % divisor != 0) return false;

    const i64 last = lesser(coarsest.count, target / coarsest.step);
    for (i64 i = ceil_div(greater<i64>(target - reach, 0), coarsest.step); i <= last; ++i) {
      --budget;
      if (budget < 0 || search(others, target - i * coarsest.step, budget)) return true;
    }
    return false;
  }

  std::array<Term, std::size_t{2} * (Dims::max_rank + 1)> terms_;
  std::size_t size_ = 0;
};

/// Adds the offsets of a view's bytes from its lowest one, and returns that one's address.
u64 add_bytes(const Named& view, Sums& sums) {
  const i64 size = size_of(view.dtype);
  u64 lowest = reinterpret_cast<u64>(view.data);
  sums.add({1, size - 1});
  for (int axis = 0; axis < view.shape->rank(); ++axis) {
    const i64 count = (*view.shape)[axis] - 1;
    if (count == 0) continue;
    const i64 step = (*view.strides)[axis] * size;
    sums.add({std::abs(step), count});
    if (step < 0) lowest -= static_cast<u64>(-step * count);
  }
  return lowest;
}

}  // namespace

bool may_overlap_itself(const Named& view) {
  Sums axes;
  for (int axis = 0; axis < view.shape->rank(); ++axis) {
    const i64 count = (*view.shape)[axis] - 1;
    if (count == 0) continue;
    if ((*view.strides)[axis] == 0) return true;
    axes.add({std::abs((*view.strides)[axis]), count});
  }

  // Two indices meet if some steps forward along one axis are undone by steps either way along the finer ones.
  Sums finer;
  i64 reach = 0;
  for (const Term axis : axes.terms()) {
    if (axis.step <= reach) {
      Sums moves = finer;
      moves.add({axis.step, axis.count - 1});
      if (moves.may_contain(reach - axis.step)) return true;
    }
    finer.add({axis.step, 2 * axis.count});
    reach += axis.reach();
  }
  return false;
}

bool may_overlap(const Named& a, const Named& b) {
  // A shared byte lies some offset above a's lowest byte, and, since offsets are symmetric, some below b's highest.
  Sums both;
  u64 b_highest = add_bytes(b, both);
  for (const Term term : both.terms()) b_highest += static_cast<u64>(term.reach());
  const u64 distance = b_highest - add_bytes(a, both);
  return distance < 2 * max_size && both.may_contain(static_cast<i64>(distance));
}

}  // namespace samebits::check
