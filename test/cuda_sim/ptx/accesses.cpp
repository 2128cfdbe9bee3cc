// Loads, stores, `cp.async` and `ldmatrix`.
#include <bit>

#include "lib/support/error.h"
#include "test/cuda_sim/ptx/instructions.h"

namespace kiln::ptx {
namespace {

/// Where each lane's bytes lie on the host.
using Places = std::array<uint8_t*, kLanes>;

template <typename Visit>
void forEachLane(uint32_t lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

Addresses addressesOf(const Row* base, int64_t offset, Space space) {
  Addresses addresses;
  if (space == Space::Shared || space == Space::Local) {
    for (int lane = 0; lane < kLanes; ++lane) addresses[lane] = static_cast<uint32_t>((*base)[lane] + offset);
  } else {
    for (int lane = 0; lane < kLanes; ++lane) addresses[lane] = valueOf<uint64_t>(base, lane) + offset;
  }
  return addresses;
}

void locateGlobal(Warp& warp, const Addresses& addresses, uint32_t lanes, int bytes, Use use,
                  Places& places) {
  GlobalMemory::Range allocation;
  forEachLane(lanes, [&](int lane) {
    const uint64_t address = addresses[lane];
    if ((address & (bytes - 1)) != 0) fail("an access of {} bytes to global memory is misaligned", bytes);
    if (!allocation.holds(address, bytes) &&
        !(allocation = warp.global.rangeAt(address)).holds(address, bytes))
      fail("thread {} reaches outside every allocation", warp.firstThread + lane);
    places[lane] = reinterpret_cast<uint8_t*>(address);
  });
  if (warp.traffic != nullptr) warp.traffic->countGlobal(addresses, lanes, use);
}

template <int bytes, Use use>
void locateShared(Warp& warp, const Addresses& addresses, uint32_t lanes, Places& places) {
  forEachLane(lanes, [&](int lane) {
    places[lane] = warp.shared.access<bytes, use>(addresses[lane], warp.firstThread + lane);
  });
  if (warp.traffic != nullptr) warp.traffic->countShared(addresses, lanes, bytes, use);
}

void locateLocal(Warp& warp, const Addresses& addresses, uint32_t lanes, int bytes, Places& places) {
  const size_t size = warp.local.size() / kLanes;
  forEachLane(lanes, [&](int lane) {
    const uint64_t address = static_cast<uint32_t>(addresses[lane]);
    if (address % bytes != 0 || address + bytes > size)
      fail("an access to local memory is misaligned or outside");
    places[lane] = &warp.local[lane * size + address];
  });
}

/// Checks the active lanes' accesses. The other lanes get a place that nobody minds.
template <int bytes, Use use>
Places locate(Warp& warp, const Instruction& instruction, int addressOperand) {
  static std::array<uint8_t, bytes> spare;
  Places places;
  places.fill(spare.data());
  const Addresses addresses =
      addressesOf(warp.operand(instruction, addressOperand), instruction.offset, instruction.space);
  const auto lanesIn = [&](Space space, uint64_t window) {
    if (instruction.space != Space::Generic) return instruction.space == space ? warp.active : 0;
    uint32_t lanes = 0;
    forEachLane(warp.active,
                [&](int lane) { lanes |= addresses[lane] >> 32 == window >> 32 ? 1U << lane : 0; });
    return lanes;
  };
  const uint32_t shared = lanesIn(Space::Shared, kSharedWindow), local = lanesIn(Space::Local, kLocalWindow);
  if (shared != 0) locateShared<bytes, use>(warp, addresses, shared, places);
  if (local != 0) locateLocal(warp, addresses, local, bytes, places);
  locateGlobal(warp, addresses, warp.active & ~(shared | local), bytes, use, places);
  return places;
}

template <typename Element, int count>
void load(Warp& warp, const Instruction& instruction) {
  const Places places = locate<count * sizeof(Element), Use::Read>(warp, instruction, count);
  for (int i = 0; i < count; ++i) {
    Row row;
    for (int lane = 0; lane < kLanes; ++lane)
      setValue(&row, lane, reinterpret_cast<const Element*>(places[lane])[i]);
    warp.write(instruction.rows[i], row);
  }
}

template <typename Element, int count>
void store(Warp& warp, const Instruction& instruction) {
  const Places places = locate<count * sizeof(Element), Use::Write>(warp, instruction, 0);
  for (int i = 0; i < count; ++i) {
    const Row* row = warp.operand(instruction, 1 + i);
    for (int lane = 0; lane < kLanes; ++lane)
      reinterpret_cast<Element*>(places[lane])[i] = valueOf<Element>(row, lane);
  }
}

/// The decoder spells a 64-bit element as two words.
template <typename Element, int... counts>
void defineLoadsAndStores(Operations& table) {
  ((table[fmt::format("ld.v{}.{}", counts, typeName<Element>())] = {load<Element, counts>, counts, 1}), ...);
  ((table[fmt::format("st.v{}.{}", counts, typeName<Element>())] =
        {store<std::make_unsigned_t<Element>, counts>, 0, counts + 1}),
   ...);
}

/// cp.async [to], [from], size, read. What is not read is zero. Until the wait, the target holds NaNs.
template <int kCopyBytes>
void startCopies(Warp& warp, const Instruction& instruction) {
  const Row &size = *warp.operand(instruction, 2), &read = *warp.operand(instruction, 3);
  uint32_t reading = 0;
  forEachLane(warp.active, [&](int lane) {
    if (size[lane] != kCopyBytes || read[lane] > kCopyBytes) fail("a cp.async has a wrong size");
    reading |= read[lane] > 0 ? 1U << lane : 0;
  });
  const Addresses to = addressesOf(warp.operand(instruction, 0), 0, Space::Shared);
  Places targets, sources;
  locateShared<kCopyBytes, Use::Write>(warp, to, warp.active, targets);
  locateGlobal(warp, addressesOf(warp.operand(instruction, 1), 0, Space::Global), reading, kCopyBytes,
               Use::Read, sources);
  forEachLane(warp.active, [&](uint32_t lane) {
    PendingCopy& copy = warp.copies.emplace_back(PendingCopy{.to = static_cast<uint32_t>(to[lane]),
                                                             .lane = lane,
                                                             .group = warp.committedGroups[lane],
                                                             .bytes = kCopyBytes});
    if (read[lane] > 0) std::memcpy(copy.data.data(), sources[lane], read[lane]);
    std::memset(targets[lane], 0xff, kCopyBytes);
  });
}

void commitCopies(Warp& warp, const Instruction&) {
  forEachLane(warp.active, [&](int lane) { ++warp.committedGroups[lane]; });
}

/// cp.async.wait_group N finishes all but the newest N groups, for this thread alone.
void awaitCopies(Warp& warp, const Instruction& instruction) {
  const uint32_t newest = (*warp.operand(instruction, 0))[0];
  std::erase_if(warp.copies, [&](const PendingCopy& copy) {
    if (!warp.isActive(static_cast<int>(copy.lane)) || copy.group + newest >= warp.committedGroups[copy.lane])
      return false;
    const uint32_t thread = warp.firstThread + copy.lane;
    uint8_t* to = copy.bytes == 8 ? warp.shared.access<8, Use::Write>(copy.to, thread)
                                  : warp.shared.access<16, Use::Write>(copy.to, thread);
    std::memcpy(to, copy.data.data(), copy.bytes);
    return true;
  });
}

/// Lanes 8 * i to 8 * i + 7 name the rows of matrix i, each of 8 halves. In register i, lane 4 * g + t gets
/// elements 2 * t and 2 * t + 1 of row g, or with `.trans`, of column g.
template <int count, bool isTransposed>
void loadMatrices(Warp& warp, const Instruction& instruction) {
  constexpr int kSide = 8, kRowBytes = 16;
  const Addresses addresses =
      addressesOf(warp.operand(instruction, count), instruction.offset, Space::Shared);
  if (warp.traffic != nullptr)
    warp.traffic->countShared(addresses, kAllLanes >> (kLanes - count * kSide), kRowBytes, Use::Read);
  for (int i = 0; i < count; ++i) {
    std::array<std::array<uint16_t, kSide>, kSide> matrix;
    for (int row = 0; row < kSide; ++row) {
      const uint8_t* bytes =
          warp.shared.access<kRowBytes, Use::Read>(addresses[i * kSide + row], SharedMemory::kSeveral);
      std::memcpy(&matrix[row], bytes, kRowBytes);
    }
    for (int row = 0; isTransposed && row < kSide; ++row) {
      for (int column = 0; column < row; ++column) std::swap(matrix[row][column], matrix[column][row]);
    }
    warp.write(instruction.rows[i], std::bit_cast<Row>(matrix));
  }
}

}  // namespace

void defineMemoryAccesses(Operations& table) {
  defineLoadsAndStores<uint8_t, 1, 2, 4>(table);
  defineLoadsAndStores<int8_t, 1, 2, 4>(table);
  defineLoadsAndStores<uint16_t, 1, 2, 4>(table);
  defineLoadsAndStores<int16_t, 1, 2, 4>(table);
  defineLoadsAndStores<uint32_t, 1, 2, 4, 8>(table);
  table["cp.async.cg.shared.global"] = {startCopies<16>, 0, 4};
  table["cp.async.ca.shared.global"] = {startCopies<8>, 0, 4};
  table["cp.async.commit_group"] = {commitCopies, 0, 0};
  table["cp.async.wait_group"] = {awaitCopies, 0, 1};
  table["ldmatrix.sync.aligned.m8n8.x4.shared.b16"] = {loadMatrices<4, false>, 4, 1, Flow::WholeWarp};
  table["ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16"] = {loadMatrices<4, true>, 4, 1, Flow::WholeWarp};
}

}  // namespace kiln::ptx
