// Each check finds a planted fault, and passes the same kernel without it.
#include <gmock/gmock.h>

#include <set>

#include "control.h"
#include "tests/kernel.h"

namespace samebits::emulated::test {
namespace {

using Id = cu::LaunchAttribute::Id;
using testing::AllOf;
using testing::HasSubstr;

/// `@@` in a body is replaced. The fault must show in every order of the warps, so each variant runs several times.
void expect_fault(const Kernel& pattern, const char* right, const char* wrong, const char* message) {
  const auto with = [&](const char* text) {
    Kernel kernel = pattern;
    std::string& body = kernel.body.find("@@") != std::string::npos ? kernel.body : kernel.earlier.back();
    body.replace(body.find("@@"), 2, text);
    return kernel;
  };
  for (int order = 0; order < 8; ++order) {
    EXPECT_EQ(with(right).fault(), "");
    EXPECT_THAT(with(wrong).fault(), HasSubstr(message));
  }
}

// `%r1` is the thread's word of the tile, and `%r2` that of the same lane in the other warp.
const std::string places = "mad.lo.u32 %r1, thread, 4, tile; xor.b32 %r2, %r1, 128;";

TEST(Faults, NameTheKernelAndTheLine) {
  EXPECT_THAT(Kernel{"\ntrap;"}.fault(), AllOf(HasSubstr("traps, at PTX line 11 (trap;)"), HasSubstr("in planted")));
}

TEST(Faults, UnknownInstruction) {
  expect_fault({"@@ %r0, 1, 2;"}, "add.s32", "frob.s32", "frob.s32 is not emulated");
  expect_fault({"@@ %r0, 1, 2;"}, "add.s32", "add.sat.s32", "add.sat.s32 is not emulated");
}

TEST(Faults, OutOfRange) {
  expect_fault({"ld.global.u32 %r0, [own+@@];"}, "0", "4", "byte 256 of an allocation");
  expect_fault({"st.u32 [own+@@], 0;"}, "0", "-4", "byte -4 of an allocation");
  expect_fault({"ld.shared.u32 %r0, [tile+@@];"}, "1020", "1024", "out of range in shared memory");
  expect_fault({".local .b32 stack[2]; st.local.u32 [stack+@@], 0;"}, "4", "8", "out of range in local memory");
  expect_fault({"ld.param.u32 %r0, [address+@@];"}, "4", "8", "out of range in its parameters");
  expect_fault({.body = "ld.shared.u32 %r0, [more+@@];",
                .dynamic_shared_bytes = 64,
                .declarations = ".extern .shared .align 16 .b8 more[];"},
               "60", "64", "out of range in shared memory");
}

TEST(Faults, WriteToAnInput) {
  const u32 input = 0;
  const auto address = reinterpret_cast<u64>(&input);
  const Region region = {address, address + sizeof input, false, "the input"};
  const auto allow = reinterpret_cast<decltype(&emulated_gpu_allow)>(cu::driver().library.symbol("emulated_gpu_allow"));
  allow(&region, 1);
  expect_fault({"mov.u64 %rd0, " + std::to_string(address) + "; @@;"}, "ld.u32 %r0, [%rd0]", "st.u32 [%rd0], 0",
               "writes to the input, which is read-only");
  allow(nullptr, 0);
}

TEST(Faults, Misaligned) {
  expect_fault({"ld.global.v2.u32 {%r0, %r1}, [out+@@];"}, "8", "4", "misaligned");
  expect_fault({"ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [tile+@@];"}, "16", "8", "misaligned");
  expect_fault({.body = "cp.async.cg.shared.global [tile], [out+@@], 16;", .threads = 1}, "16", "8", "misaligned");
  expect_fault({.body = "cp.async.cg.shared.global [tile], [out+@@], 16, 0;", .threads = 1}, "16", "8", "misaligned");
}

TEST(Faults, MemoryStartsAsGarbage) {
  std::set<u32> seen;
  for (int order = 0; order < 16; ++order) {
    seen.insert(Kernel{"ld.shared.u32 %r0, [tile]; st.u32 [own], %r0;"}.run()[0]);
    seen.insert(Kernel{".local .b32 stack; ld.local.u32 %r0, [stack]; st.u32 [own], %r0;"}.run()[0]);
  }
  EXPECT_EQ(seen, (std::set<u32>{0x7FFF7FFF, 0x7B7B7B7B}));
}

TEST(Faults, CopyThatIsNotWaitedFor) {
  const std::string copy = places + "cp.async.ca.shared.global [%r1], [own], 4;";
  const char* message = "has waited for its cp.async";
  expect_fault(
      {copy + "cp.async.commit_group; cp.async.commit_group; cp.async.wait_group @@; ld.shared.u32 %r0, [%r1];"}, "1",
      "2", message);
  expect_fault({copy + "@@ cp.async.wait_group 0; ld.shared.u32 %r0, [%r1];"}, "cp.async.commit_group;", "", message);
  expect_fault({copy + "@@ ld.shared.u32 %r0, [%r2];"}, "cp.async.wait_all; bar.sync 0;",
               "bar.sync 0; cp.async.wait_all;", "shared memory");
}

TEST(Faults, Races) {
  expect_fault({places + "st.shared.u32 [%r1], 1; @@ ld.shared.u32 %r0, [%r2];"}, "bar.sync 0;", "", "race");
  expect_fault({places + "ld.shared.u32 %r0, [%r2]; @@ st.shared.u32 [%r1], 1;"}, "bar.sync 0;", "bar.warp.sync -1;",
               "race");
  expect_fault({places + "ld.shared.u32 %r0, [%r2]; @@ cp.async.ca.shared.global [%r1], [own], 4;"}, "bar.sync 0;", "",
               "shared memory");
  expect_fault({"st.shared.u32 [tile], @@;"}, "7", "warp", "race");
  expect_fault({"mad.lo.u32 %r1, warp, @@, tile; st.shared.u8 [%r1], warp; ld.shared.u8 %r0, [%r1];"}, "1", "0",
               "race");
}

TEST(Faults, RacesBetweenLanes) {
  // `%r2` is the word of the neighbouring lane.
  const std::string near = "mad.lo.u32 %r1, thread, 4, tile; xor.b32 %r2, %r1, 4;";
  const std::string matrix = "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [tile];";
  const auto expect_race = [](const std::string& body, const char* right, const char* wrong) {
    expect_fault({.body = body, .threads = 32}, right, wrong, "race between its lanes");
  };
  const std::string copy_then_load = near + "cp.async.ca.shared.global [%r1], [own], 4; cp.async.wait_all; @@" + matrix;
  for (const std::string& body : {near + "st.shared.u32 [%r1], 1; @@ ld.shared.u32 %r0, [%r2];",
                                  near + "ld.shared.u32 %r0, [%r2]; @@ st.shared.u32 [%r1], 1;",
                                  near + "st.shared.u32 [%r2], 1; @@ st.shared.u32 [%r1], 2;", copy_then_load}) {
    expect_race(body, "bar.warp.sync -1;", "");
    expect_race(body, "bar.sync 0;", "shfl.sync.idx.b32 %r3, thread, 0, 31, -1;");
  }
  expect_race(near + "@@ st.shared.u32 [%r1], 1;", matrix.c_str(), "ld.shared.u32 %r0, [tile];");
  // A lane's own read does not hide another's, and lanes may share a word.
  expect_race(near + "ld.shared.u32 %r0, [@@]; ld.shared.u32 %r0, [%r1]; st.shared.u32 [%r1], 1;", "%r1", "%r2");
  expect_race("mad.lo.u32 %r1, thread, 2, tile; ld.shared.u16 %h0, [%r1+@@]; st.shared.u16 [%r1], 1;", "0", "2");
  expect_race("st.shared.u32 [tile], @@; ld.shared.u32 %r0, [tile];", "7", "thread");
}

TEST(Faults, RacesBetweenBlocks) {
  const auto expect_race = [](const std::string& body, const char* right, const char* wrong) {
    expect_fault({.body = body, .threads = 1, .blocks = 2}, right, wrong, "race");
  };
  const std::string mine = "mad.wide.u32 %rd0, block, 1, out;";
  expect_race("st.u32 [out], @@;", "7", "block");
  expect_race(mine + "st.u8 [%rd0+4], 9; ld.u8 %r0, [@@];", "%rd0+4", "out+4");
  expect_race(mine + "ld.u8 %r0, [out+@@]; ld.u8 %r0, [%rd0]; st.u8 [%rd0], 9;", "2", "1");
  expect_race("@@", "red.add.u32 [out], 1;", "ld.u32 %r0, [out]; add.u32 %r0, %r0, 1; st.u32 [out], %r0;");

  // Block 0 hands word 1 to block 1, under a flag in word 0.
  const auto hand_over = [](const std::string& release, const std::string& acquire) {
    return "setp.ne.u32 %p0, block, 0; @%p0 bra again; st.u32 [out+4], 9;" + release + ".gpu.u32 [out], 1; ret;" +
           "again: " + acquire + ".gpu.u32 %r0, [out]; setp.eq.u32 %p0, %r0, 0; @%p0 bra again; ld.u32 %r0, [out+4];";
  };
  expect_race(hand_over("@@", "ld.acquire"), "st.release", "st.relaxed");
  expect_race(hand_over("@@ st.relaxed", "ld.acquire"), "fence.acq_rel.gpu;", "fence.acq_rel.cta;");
  expect_race(hand_over("st.release", "@@"), "ld.acquire", "ld.relaxed");
}

Kernel under_pdl(const std::string& body, const std::vector<std::string>& earlier = {}) {
  return {.body = body, .attribute = Id::programmatic_serialization, .target = 120, .earlier = earlier};
}

const std::string pdl_wait = "griddepcontrol.wait;";

TEST(Faults, AccessBeforeTheCallersKernelHasEnded) {
  const char* message = "before griddepcontrol.wait";
  expect_fault(under_pdl("@@ st.u32 [own], 9;" + pdl_wait), "griddepcontrol.wait;", "", message);
  expect_fault(under_pdl("@@ ld.u32 %r0, [own];" + pdl_wait), "griddepcontrol.wait;", "", message);
  expect_fault(under_pdl("setp.lt.u32 %p0, thread, @@; @%p0 " + pdl_wait + "st.u32 [own], 9;"), "64", "63", message);
  expect_fault(under_pdl("ld.u32 %r0, [out];" + pdl_wait + "ld.u32 %r0, [out+@@];"), "0", "4", message);
  expect_fault(under_pdl(places + "@@ cp.async.ca.shared.global [%r1], [own], 4; cp.async.wait_all;" + pdl_wait),
               "griddepcontrol.wait;", "", message);
  expect_fault(under_pdl("@@"), "griddepcontrol.wait;", "", "no thread having waited");
}

TEST(Faults, AccessBeforeTheCallsOwnKernelHasEnded) {
  const char* message = "before griddepcontrol.wait";
  const std::vector<std::string> earlier = {pdl_wait + "st.u32 [out], 9; ld.u32 %r0, [out+4];"};
  expect_fault(under_pdl("ld.u32 %r0, [out+@@];" + pdl_wait, earlier), "4", "0", message);
  expect_fault(under_pdl("st.u32 [out+@@], 9;" + pdl_wait, earlier), "8", "4", message);
  // The kernel before the previous one has ended only if the previous one waited before it let this one start.
  expect_fault(under_pdl("ld.u32 %r0, [out];" + pdl_wait, {earlier[0], "@@"}),
               "griddepcontrol.wait; griddepcontrol.launch_dependents;",
               "griddepcontrol.launch_dependents; griddepcontrol.wait;", message);
}

TEST(Faults, NamedBarriersOrderOnlyTheirWarps) {
  expect_fault({places + "st.shared.u32 [%r1], 1; @@ ld.shared.u32 %r0, [%r2];"}, "bar.sync 1, 64;",
               "bar.sync warp, 32;", "race");
  const std::string roles = "setp.eq.u32 %p0, warp, 0;";
  expect_fault({roles + "@@ @!%p0 bar.sync 1, 64; @!%p0 ld.shared.u32 %r0, [tile];"},
               "@%p0 st.shared.u32 [tile], 1; @%p0 bar.arrive 1, 64;",
               "@%p0 bar.arrive 1, 64; @%p0 st.shared.u32 [tile], 1;", "race");
}

TEST(Faults, MemoryBarriers) {
  const std::string start =
      places + "setp.eq.u32 %p0, thread, 0; @%p0 mbarrier.init.shared.b64 [tile+512], 64; bar.sync 0;";
  const std::string wait =
      "again: mbarrier.test_wait.parity.shared.b64 %p1, [tile+512], 0; @!%p1 bra again;"
      "ld.shared.u32 %r0, [%r2]; st.u32 [own], %r0;";
  expect_fault({start + "@@" + wait}, "st.shared.u32 [%r1], 1; mbarrier.arrive.shared.b64 _, [tile+512];",
               "mbarrier.arrive.shared.b64 _, [tile+512]; st.shared.u32 [%r1], 1;", "race");
  const std::string copy = start + "cp.async.ca.shared.global [%r1], [own], 4;";
  const char* arrive = "cp.async.mbarrier.arrive.noinc.shared.b64 [tile+512];";
  expect_fault({copy + "@@" + wait}, arrive, "mbarrier.arrive.shared.b64 _, [tile+512];", "its cp.async");
  expect_fault({copy + "@@" + wait}, arrive, "cp.async.mbarrier.arrive.shared.b64 [tile+512];", "deadlock");
  EXPECT_EQ(Kernel{copy + arrive + wait}.run()[3], 35);
  expect_fault({start + "mbarrier.arrive.shared.b64 _, [tile+@@];"}, "512", "520", "not initialized");
}

TEST(Faults, Deadlocks) {
  expect_fault({"bar.sync @@, 64;"}, "1", "warp", "deadlock");
  expect_fault(
      {.body = "setp.eq.u32 %p0, thread, 0; @%p0 bra other; bar.warp.sync @@; other: bar.sync 0;", .threads = 32}, "-2",
      "-1", "waits for its other lanes");
}

TEST(Faults, BlocksAreNotAllResident) {
  const std::string meet =
      "red.global.add.u32 [out], 1; mov.u32 %r1, %nctaid.x;"
      "again: ld.acquire.gpu.u32 %r0, [out]; setp.lt.u32 %p0, %r0, %r1; @%p0 bra again;";
  EXPECT_EQ((Kernel{.body = meet, .threads = 1, .blocks = 2}.fault()), "");
  EXPECT_THAT((Kernel{.body = meet, .threads = 1, .blocks = 4}.fault()),
              AllOf(HasSubstr("deadlock"), HasSubstr("spins")));
}

TEST(Faults, BlocksAndWarpsRunInManyOrders) {
  const std::string tickets =
      "and.b32 %r1, thread, 31; setp.ne.u32 %p0, %r1, 0; @%p0 ret; atom.add.u32 %r0, [out], 1;"
      "mad.wide.u32 %rd0, %r0, 4, out; add.u32 %r1, block, warp; st.u32 [%rd0+4], %r1;";
  for (const auto& [threads, blocks] : {std::pair(32U, 8U), std::pair(256U, 1U)}) {
    std::set<std::vector<u32>> orders;
    for (int i = 0; i < 8; ++i) orders.insert(Kernel{tickets, threads, blocks}.run());
    EXPECT_GT(orders.size(), 4);
  }
}

TEST(Faults, WarpInstructionsNeedTheirLanes) {
  expect_fault({"shfl.sync.idx.b32 %r0, thread, 1, 31, @@;"}, "-1", "0xFFFF", "not in its own member mask");
  expect_fault({"setp.lt.u32 %p0, thread, @@; @%p0 movmatrix.sync.aligned.m8n8.trans.b16 %r0, thread;"}, "32", "16",
               "only some lanes");
}

TEST(Faults, Launches) {
  EXPECT_THAT((Kernel{.body = "", .attribute = Id::cluster_shape}.fault()), HasSubstr("clusters"));
  EXPECT_THAT((Kernel{.body = "", .attribute = Id::programmatic_serialization}.fault()), HasSubstr("PDL"));
  EXPECT_THAT((Kernel{.body = "", .threads = 288}.fault()), HasSubstr("allows 256 threads"));
  EXPECT_EQ((Kernel{.body = "", .dynamic_shared_bytes = 47 * 1024}.fault()), "");
  EXPECT_THAT((Kernel{.body = "", .dynamic_shared_bytes = 47 * 1024 + 1}.fault()), HasSubstr("is allowed 48128"));
}

}  // namespace
}  // namespace samebits::emulated::test
