#include "emulator/tma.h"

#include <algorithm>
#include <cstring>

#include "emulator/chip.h"

namespace samebits::emulated {
namespace {

/// What the emulator keeps in a `TensorMap`.
struct Boxes {
  View4 view;
  std::array<int, 4> box;

  [[nodiscard]] u32 width() const { return box[3] * size_of(view.dtype); }
  [[nodiscard]] u32 bytes() const { return box[0] * box[1] * box[2] * width(); }
};
static_assert(sizeof(Boxes) <= sizeof(TensorMap));

/// One box, and its place in a block's shared memory.
struct Copy {
  Boxes map;
  Origin origin;
  Block& block;
  u32 offset;

  Copy(const TensorMap& encoded, const Origin& origin, Block& block, u32 offset)
      : origin(origin), block(block), offset(offset) {
    std::memcpy(static_cast<void*>(&map), &encoded, sizeof map);
    require(map.view.data != nullptr, "a tensor map is not set");
    require(offset % (8 * map.width()) == 0 && origin[3] * size_of(map.view.dtype) % 16 == 0, "a box is misplaced");
  }

  /// Calls `move(shared, global, bytes)` for each chunk of 16 bytes. So many of them lie inside the tensor.
  void for_each_chunk(const auto& move) const {
    const i64 size = size_of(map.view.dtype);
    for (u32 byte = 0; byte < map.bytes(); byte += 16) {
      const i64 column = origin[3] * size + byte % map.width();
      i64 inside = column < 0 ? 0 : std::clamp<i64>(map.view.shape[3] * size - column, 0, 16);
      i64 from = column;
      for (u32 axis = 3, rest = byte / map.width(); axis-- > 0; rest /= map.box[axis]) {
        const i64 index = i64{origin[axis]} + rest % map.box[axis];
        if (index < 0 || index >= map.view.shape[axis]) inside = 0;
        from += index * map.view.stride[axis] * size;
      }
      move(block.async_chunk(swizzled(offset + byte, map.width())),
           static_cast<u8*>(map.view.data) + (inside > 0 ? from : 0), inside);
    }
  }
};

}  // namespace

TensorMap encode_map(const View4& view, const std::array<int, 4>& box) {
  const Boxes boxes = {view, box};
  require(runtime::tma_can_address(view) && std::ranges::min(view.shape) > 0, "a tensor map has a bad view");
  require(
      std::ranges::min(box) > 0 && std::ranges::max(box) <= 256 && boxes.width() % 16 == 0 && 128 % boxes.width() == 0,
      "a tensor map has a bad box");
  TensorMap map = {};
  std::memcpy(&map, &boxes, sizeof boxes);
  return map;
}

void load_box(u32 to, const TensorMap& map, const Origin& origin, u32 barrier, u32 ranks, bool group_of_2) {
  require(me().follows_previous_grid, "a copy starts before the previous grid has ended");
  Block& own = my_block();
  const u32 owner = barrier >> Block::rank_shift;
  require(group_of_2 ? owner / 2 == own.rank / 2 : owner == own.rank, "a load names a barrier out of its reach");
  own.cluster.for_each(ranks, [&](Block& block) {
    const Copy copy(map, origin, block, own.own_offset(to));
    for (u32 byte = 0; byte < copy.map.bytes(); byte += 16)
      std::memset(block.async_chunk(copy.offset + byte), 0xFF, 16);
    Block& signalled = group_of_2 ? own.cluster.block(block.rank / 2 * 2 + owner % 2) : block;
    block.tma.later([copy, &signalled, barrier] {
      copy.for_each_chunk([](u8* shared, const u8* global, i64 bytes) {
        std::memset(shared, 0, 16);
        std::memcpy(shared, global, bytes);
      });
      signalled.mbarrier(Block::offset_of(barrier)).signal(0, -static_cast<int>(copy.map.bytes()));
    });
  });
}

void store_box(const TensorMap& map, const Origin& origin, u32 from) {
  require(me().follows_previous_grid, "a copy starts before the previous grid has ended");
  const Copy copy(map, origin, my_block(), my_block().own_offset(from));
  ++me().store_groups.back();
  my_block().tma.later([copy, &thread = me(), group = me().store_groups.size() - 1] {
    copy.for_each_chunk([](const u8* shared, u8* global, i64 bytes) {
      require(bytes % 16 == 0, "a store reaches past the end of a row");
      std::memcpy(global, shared, bytes);
      chip.stored_bytes += bytes;
    });
    --thread.store_groups[group];
    thread.store_waiters.wake();
  });
}

void tma_store_commit() { me().store_groups.push_back(0); }

void tma_store_wait_read(int pending_groups) {
  const std::vector<int>& groups = me().store_groups;
  const auto older = std::max<i64>(std::ssize(groups) - 1 - pending_groups, 0);
  me().store_waiters.wait_until([&] { return std::count(groups.begin(), groups.begin() + older, 0) == older; });
}

}  // namespace samebits::emulated
