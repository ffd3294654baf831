// Instructions against values that follow from the PTX manual. The golden tests hold whole kernels to an H100's bits.
#include <gtest/gtest.h>

#include <bit>

#include "samebits/text.h"
#include "tests/kernel.h"

namespace samebits::emulated::test {
namespace {

/// `%r0` in each thread.
std::vector<u32> results_of(const std::string& body, u32 threads) {
  return Kernel{.body = body + "; st.u32 [own], %r0;", .threads = threads}.run();
}

void expect_results(std::initializer_list<std::pair<const char*, u32>> cases) {
  for (const auto& [body, expected] : cases) EXPECT_EQ(results_of(body, 1)[0], expected) << body;
}

void expect_lanes(const std::string& body, u32 (*expected)(u32 lane)) {
  const std::vector<u32> results = results_of(body, 32);
  for (u32 lane = 0; lane < 32; ++lane) EXPECT_EQ(results[lane], expected(lane)) << body << " in lane " << lane;
}

TEST(Instructions, Integers) {
  expect_results({{"div.s32 %r0, -7, 2", -3},
                  {"rem.s32 %r0, -7, 2", -1},
                  {"div.u32 %r0, 0xFFFFFFFF, 3", 0x55555555},
                  {"mul.hi.s32 %r0, -2, 0x7FFFFFFF", -1},
                  {"mul.wide.s16 %r0, -3, 5", -15},
                  {"mul.hi.u64 %rd0, -1, 7; cvt.u32.u64 %r0, %rd0", 6},
                  {"max.u16x2 %r0, 0x80000001, 0x00010002", 0x80000002},
                  {"min.s16x2 %r0, 0x80000001, 0x0001FFFF", 0x8000FFFF},
                  {"shl.b32 %r0, 1, 32", 0},
                  {"shr.s32 %r0, -8, 40", -1},
                  {"add.u16 %h0, 0xFFFF, 3; shr.u16 %h0, %h0, 1; cvt.u32.u16 %r0, %h0", 1},
                  {"cvt.s32.s8 %r0, 0x180", -128},
                  {"cvt.sat.u8.s32 %r0, 300", 255},
                  {"st.u8 [out], 0xFE; ld.s8 %rd0, [out]; mov.b64 {_, %r0}, %rd0", -1}});
}

TEST(Instructions, Bits) {
  expect_results({{"prmt.b32 %r0, 0x33221180, 0x77665544, 0x8741", 0xFF774411},
                  {"lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x6A", 0x6A},
                  {"shf.l.wrap.b32 %r0, 0xA0000000, 1, 36", 0x1A},
                  {"shf.r.clamp.b32 %r0, 1, 2, 36", 2},
                  {"bfe.s32 %r0, 0xF00, 8, 4", -1},
                  {"bfe.u32 %r0, 0xF0000000, 28, 8", 15},
                  {"bfi.b32 %r0, 0xFF, 0x1000, 4, 4", 0x10F0},
                  {"bfind.u32 %r0, 0x50", 6},
                  {"brev.b32 %r0, 6", 0x60000000}});
}

TEST(Instructions, FloatingPoint) {
  expect_results(
      {{"add.rn.f32 %r0, 0f7F800000, 0fFF800000", 0x7FFFFFFF},
       {"add.rp.f32 %r0, 0f3F800000, 0f00000001", 0x3F800001},
       {"div.rz.f32 %r0, 0f3F800000, 0f40400000", 0x3EAAAAAA},
       {"div.rn.f32 %r0, 0f3F800000, 0f40400000", 0x3EAAAAAB},
       {"add.ftz.f32 %r0, 0f00000001, 0f00000001", 0},
       {"add.sat.f32 %r0, 0f3F800000, 0f3F800000", 0x3F800000},
       {"min.f32 %r0, 0f00000000, 0f80000000", 0x80000000},
       {"max.f32 %r0, 0fFFC00000, 0fBF800000", 0xBF800000},
       {"max.NaN.f32 %r0, 0fFFC00000, 0fBF800000", 0x7FFFFFFF},
       {"setp.ne.f32 %p0, 0f7FC00000, 0f00000000; selp.u32 %r0, 1, 0, %p0", 0},
       {"setp.neu.f32 %p0, 0f7FC00000, 0f00000000; selp.u32 %r0, 1, 0, %p0", 1},
       {"ex2.approx.f32 %r0, 0fC3020000", 0x00080000},
       {"mul.rn.f16x2 %r0, 0x00017C00, 0x40000000", 0x00027FFF},
       {"mov.b64 %rd0, {0f3F800000, 0f40400000}; fma.rn.f32x2 %rd0, %rd0, %rd0, %rd0; mov.b64 {_, %r0}, %rd0",
        0x41400000},
       // 1.5 × (1 + 3/128) is a tie, which the tiny addend decides.
       {"fma.rn.bf16x2 %r0, 0x3FC03FC0, 0x3F833F83, 0x00010000", 0x3FC53FC4}});
}

TEST(Instructions, Conversions) {
  expect_results({{"cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000", 0x3F803F82},
                  {"cvt.rz.bf16x2.f32 %r0, 0f3F80FFFF, 0fBF80FFFF", 0x3F80BF80},
                  {"cvt.rn.f16x2.f32 %r0, 0f477FF000, 0fFFC00000", 0x7C007FFF},
                  {"cvt.rz.f16x2.f32 %r0, 0f477FF000, 0f33800000", 0x7BFF0001},
                  {"cvt.rn.relu.f16x2.f32 %r0, 0fBF800000, 0f3F800000", 0x3C00},
                  {"cvt.rn.satfinite.e4m3x2.f32 %h0, 0f7F800000, 0fBF800000; cvt.u32.u16 %r0, %h0", 0x7EB8},
                  {"cvt.rn.f16x2.e4m3x2 %r0, 0xFF01", 0x7FFF1800},
                  {"cvt.f32.f16 %r0, 0x8001", 0xB3800000},
                  {"cvt.rm.f32.s32 %r0, -16777217", 0xCB800001},
                  {"cvt.rp.f32.u64 %r0, 0x8000000000000001", 0x5F000001},
                  {"cvt.rni.s32.f32 %r0, 0f40200000", 2},
                  {"cvt.rmi.f32.f32 %r0, 0fBE800000", 0xBF800000},
                  {"cvt.rzi.s32.f32 %r0, 0f7F800000", 0x7FFFFFFF},
                  {"cvt.rzi.u32.f32 %r0, 0f7FC00000", 0}});
}

TEST(Instructions, Exchanges) {
  expect_lanes("shfl.sync.up.b32 %r0, thread, 2, 0x1800, -1", [](u32 lane) { return lane % 8 < 2 ? lane : lane - 2; });
  expect_lanes("shfl.sync.down.b32 %r1|%p0, thread, 1, 31, -1; selp.u32 %r0, %r1, 0, %p0",
               [](u32 lane) { return (lane + 1) % 32; });
  expect_lanes("setp.lt.u32 %p0, thread, 4; vote.sync.ballot.b32 %r0, !%p0, -1", [](u32) { return ~15U; });
  expect_lanes("shr.u32 %r1, thread, 2; match.any.sync.b32 %r0, %r1, -1", [](u32 lane) { return 15U << lane / 4 * 4; });
  expect_lanes("and.b32 %r1, thread, 16; shl.b32 %r1, 0xFFFF, %r1; redux.sync.max.u32 %r0, thread, %r1",
               [](u32 lane) { return lane | 15; });
  expect_lanes("elect.sync _|%p0, -1; selp.u32 %r0, 1, 0, %p0", [](u32 lane) { return u32{lane == 31}; });
  EXPECT_EQ(results_of("setp.lt.u32 %p0, thread, 37; bar.red.popc.u32 %r0, 0, %p0", 64)[63], 37);
}

TEST(Instructions, DivergentLanesWaitForEachOther) {
  // The spinning lanes have the lower program counter.
  expect_lanes(R"(st.volatile.shared.u32 [tile], 0; setp.eq.u32 %p0, thread, 31; @%p0 bra writer;
                  again: ld.volatile.shared.u32 %r0, [tile]; setp.eq.u32 %p1, %r0, 0; @%p1 bra again; bra done;
                  writer: mov.u32 %r0, 9; st.volatile.shared.u32 [tile], 9; done:)",
               [](u32) { return 9U; });
  expect_lanes(R"(setp.eq.u32 %p0, thread, 31; @%p0 bra writer; bar.warp.sync -1; bra done;
                  writer: st.shared.u32 [tile], 9; bar.warp.sync -1; done: ld.shared.u32 %r0, [tile])",
               [](u32) { return 9U; });
  expect_lanes(R"(and.b32 %r1, thread, 1; table: .branchtargets even, odd; brx.idx %r1, table;
                  done: shfl.sync.bfly.b32 %r0, %r2, 1, 31, -1; bra end;
                  even: mov.u32 %r2, 5; bra done; odd: mov.u32 %r2, 6; bra done; end:)",
               [](u32 lane) { return 6 - lane % 2; });
}

TEST(Instructions, CallsAndConstants) {
  const Kernel kernel = {.body = R"({ .param .b32 argument; .param .b32 result; st.param.b32 [argument], thread;
                                      call.uni (result), look_up, (argument); ld.param.b32 %r0, [result]; }
                                    st.u32 [own], %r0;)",
                         .threads = 3,
                         .words = 3,
                         .declarations = R"(.const .align 4 .b8 table[12] = {7, 0, 0, 0, 8, 1};
                           .func (.param .b32 entry) look_up(.param .b32 index) {
                             .reg .b32 %r<2>; .reg .b64 %rd<1>; ld.param.u32 %r0, [index]; mad.wide.u32 %rd0, %r0, 4, table;
                             ld.const.u32 %r1, [%rd0]; st.param.b32 [entry], %r1; ret; })"};
  EXPECT_EQ(kernel.run(), (std::vector<u32>{7, 264, 0}));
}

TEST(Instructions, CopiesFillWithZeros) {
  expect_results(
      {{"cp.async.ca.shared.global [tile], [out+4], 4, 1; cp.async.wait_all; ld.shared.u32 %r0, [tile]", 1},
       {"cp.async.ca.shared.global [tile], [out+-64], 4, 0; cp.async.wait_all; ld.shared.u32 %r0, [tile]", 0}});
}

TEST(Instructions, MatricesInSharedMemory) {
  // Half i of the tile holds i, and the lanes name its rows of 16 bytes from the last to the first.
  std::string load = "mad.lo.u32 %r1, thread, 4, tile;";
  for (int i = 0; i < 4; ++i) {
    load += concat("mad.lo.u32 %r2, thread, 0x20002, ", 0x10000 + i * 0x400040, "; st.shared.u32 [%r1+", 128 * i,
                   "], %r2;");
  }
  load += "bar.warp.sync -1; mad.lo.u32 %r1, thread, -16, tile; ldmatrix.sync.aligned.m8n8.shared.b16";
  const auto transposed = [](u32 lane) { return ((23 - lane % 4 * 2) * 8 + lane / 4) * 0x10001 - 0x80000; };
  expect_lanes(load + ".x4 {%r3, %r4, %r0, %r5}, [%r1+496]",
               [](u32 lane) { return ((15 - lane / 4) * 8 + lane % 4 * 2) * 0x10001 + 0x10000; });
  expect_lanes(load + ".x2.trans {%r3, %r0}, [%r1+496]", transposed);
  expect_lanes(load + ".x2 {%r3, %r4}, [%r1+496]; movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r4", transposed);
}

TEST(Instructions, MatricesAreStoredAsTheyAreLoaded) {
  const auto round_trip = [](const char* store, const char* load) {
    return concat("mad.lo.u32 %r1, thread, 16, tile; mad.lo.u32 %r2, thread, 0x10001, 0x400000; stmatrix.sync.aligned",
                  store, ".m8n8.x2.shared.b16 [%r1], {thread, %r2}; bar.warp.sync -1; ldmatrix.sync.aligned", load,
                  ".m8n8.x2.shared.b16 {%r3, %r0}, [%r1]");
  };
  const auto given = [](u32 lane) { return lane * 0x10001 + 0x400000; };
  expect_lanes(round_trip("", ""), given);
  expect_lanes(round_trip(".trans", ".trans"), given);
}

TEST(Instructions, MatrixProductThatUnderflowsIsPlusZero) {
  // Sixteen products of −2^−78 and 2^−78.
  expect_lanes(R"(mov.b32 %r1, 0x98809880; mov.b32 %r2, 0x18801880; mov.b32 %r3, 0;
                  mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%r0, %r4, %r5, %r6}, {%r1, %r1, %r1, %r1},
                                                                      {%r2, %r2}, {%r3, %r3, %r3, %r3})",
               [](u32) { return 0U; });
}

TEST(Instructions, MatrixProduct) {
  // a[i][k] = i + 2k and b[k][j] = k + 3j, with 2 × the lane's column in %r14 and its row in %r15.
  const auto pair = [](int to, int of_row, int first, int of_k) {
    return concat("mad.lo.u32 %r12, %r15, ", of_row, ", ", first, "; mad.lo.u32 %r12, %r14, ", of_k,
                  ", %r12; add.u32 %r13, %r12, ", of_k,
                  "; cvt.rn.f32.u32 %r12, %r12; cvt.rn.f32.u32 %r13, %r13; cvt.rn.bf16x2.f32 %r", to, ", %r13, %r12;");
  };
  const std::string product =
      "shr.u32 %r15, thread, 2; shl.b32 %r14, thread, 1; and.b32 %r14, %r14, 6;" + pair(5, 1, 0, 2) + pair(6, 1, 8, 2) +
      pair(7, 1, 16, 2) + pair(8, 1, 24, 2) + pair(9, 3, 0, 1) + pair(10, 3, 8, 1) +
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%r1, %r2, %r3, %r4}, {%r5, %r6, %r7, %r8}, {%r9, %r10},"
      "{0f00000000, 0f3F800000, 0f40000000, 0f40400000};";
  for (u32 word = 0; word < 4; ++word) {
    const std::vector<u32> results = results_of(concat(product, "mov.b32 %r0, %r", 1 + word), 32);
    for (u32 lane = 0; lane < 32; ++lane) {
      u32 sum = word;
      for (u32 k = 0; k < 16; ++k) sum += (lane / 4 + word / 2 * 8 + 2 * k) * (k + 3 * (lane % 4 * 2 + word % 2));
      EXPECT_EQ(std::bit_cast<float>(results[lane]), static_cast<float>(sum));
    }
  }
}

}  // namespace
}  // namespace samebits::emulated::test
