#pragma once

namespace samebits {

/// Hands out consecutive regions, as offsets. It lays out both shared memory, at compile time, and the workspace.
template <class Offset = int>
class Allocator {
 public:
  constexpr explicit Allocator(Offset start = 0) : end_(start) {}

  /// The offset of a new region of that many bytes.
  constexpr Offset take(Offset bytes, Offset alignment = 1) {
    const Offset offset = (end_ + alignment - 1) / alignment * alignment;
    end_ = offset + bytes;
    return offset;
  }

  [[nodiscard]] constexpr Offset end() const { return end_; }

 private:
  Offset end_;
};

}  // namespace samebits
