#pragma once

#include "device/core/ring.cuh"
#include "device/ptx/shared.cuh"

namespace samebits::core {

/// A ring whose stages are small messages, such as work tiles. One warp sends them to others of its block, in order.
template <class Message, int Slots = mailbox_slots>
class Mailbox {
 public:
  SB_INLINE explicit Mailbox(u32 memory) : ring_(memory, memory + Slots * sizeof(Message)) {}

  SB_INLINE void init(int consumer_warps) const { ring_.init(consumer_warps); }

  SB_INLINE void send(const Message& message) {
    post(message);
    advance();
  }

  /// The first half of `send`. Until `advance`, the sender can `receive` the message too.
  SB_INLINE void post(const Message& message) const {
    ring_.wait_until_empty();
    if (ptx::elect_one()) {
      slot() = message;
      ptx::mbarrier_arrive(ring_.full_barrier());
    }
  }

  SB_INLINE void advance() { ring_.advance(); }

  /// The next message. It stays in shared memory until `release`, so its fields need not hold registers.
  SB_INLINE const Message& receive() const {
    ring_.wait_until_full();
    return slot();
  }

  SB_INLINE void release() {
    __syncwarp();
    ring_.release_and_advance();
  }

 private:
  [[nodiscard]] SB_INLINE Message& slot() const {
    return *static_cast<Message*>(__cvta_shared_to_generic(ring_.address()));
  }

  Ring<Slots, sizeof(Message), false> ring_;
};

}  // namespace samebits::core
