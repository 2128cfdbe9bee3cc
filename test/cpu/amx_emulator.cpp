// Encodings and meanings are those of Intel's manual, volume 2B.
#include "test/cpu/amx_emulator.h"

#include <ucontext.h>

#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>

namespace kiln::test {
namespace {

constexpr int kTiles = 8, kRows = 16, kRowBytes = 64;

struct TileConfig {
  uint8_t palette, startRow, reserved[14];
  uint16_t rowBytes[16];
  uint8_t rows[16];
};

TileConfig config;
std::array<std::array<std::array<uint8_t, kRowBytes>, kRows>, kTiles> tiles;
AmxEmulator::Counts counted;

// As the processor would fault.
void require(bool holds) {
  if (!holds) std::abort();
}

template <typename T>
T read(const uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

#ifdef __x86_64__
/// One with a three-byte VEX prefix.
struct Instruction {
  explicit Instruction(const greg_t* registers) {
    constexpr int kByNumber[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                 REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    const auto* bytes = std::bit_cast<const uint8_t*>(registers[REG_RIP]);
    require(bytes[0] == 0xc4 && (bytes[1] & 0x1f) == 2);
    code = bytes[3] << 4 | (bytes[2] & 3);
    third = ~bytes[2] >> 3 & 15;
    const int mode = bytes[4] >> 6;
    first = bytes[4] >> 3 & 7;
    int base = second = bytes[4] & 7;
    if ((isOnTiles = mode == 3)) return;
    if (base == 4) {
      const int sib = bytes[length++], number = (sib >> 3 & 7) | (~bytes[1] >> 3 & 8);
      if (number != 4) index = registers[kByNumber[number]] << (sib >> 6);
      base = sib & 7;
    }
    require(mode != 0 || base != 5);
    const int64_t displacement = mode == 1   ? read<int8_t>(bytes + length)
                                 : mode == 2 ? read<int32_t>(bytes + length)
                                             : 0;
    length += mode * mode;
    address = std::bit_cast<uint8_t*>(registers[kByNumber[base | (~bytes[1] >> 2 & 8)]] + displacement);
  }

  int code, length = 5;  ///< The opcode, and then a digit for its prefix: none, 66, F3 or F2.
  int first, second, third;
  bool isOnTiles;
  uint8_t* address = nullptr;
  int64_t index = 0;
};

template <typename Sum>
void multiply(const Instruction& in, Sum (*add)(Sum, const uint8_t*, const uint8_t*)) {
  require(in.first != in.second && in.second != in.third && in.first != in.third);
  require(config.rows[in.first] == config.rows[in.second] &&
          config.rowBytes[in.first] == config.rowBytes[in.third] &&
          config.rowBytes[in.second] == 4 * config.rows[in.third]);
  for (size_t row = 0; row < config.rows[in.first]; ++row) {
    for (size_t at = 0; at < config.rowBytes[in.first]; at += 4) {
      Sum sum = read<Sum>(&tiles[in.first][row][at]);
      for (size_t k = 0; k < config.rows[in.third]; ++k)
        sum = add(sum, &tiles[in.second][row][4 * k], &tiles[in.third][k][at]);
      std::memcpy(&tiles[in.first][row][at], &sum, sizeof sum);
    }
  }
  ++counted.products;
}

float addBrainFloats(float sum, const uint8_t* a, const uint8_t* b) {
  const auto widened = [](const uint8_t* bytes) {
    return std::bit_cast<float>(uint32_t{read<uint16_t>(bytes)} << 16);
  };
  return sum + widened(a) * widened(b) + widened(a + 2) * widened(b + 2);
}

uint32_t addBytes(uint32_t sum, const uint8_t* a, const uint8_t* b) {
  for (int i = 0; i < 4; ++i) sum += a[i] * read<int8_t>(b + i);
  return sum;
}

void move(const Instruction& in, bool loads) {
  for (int row = 0; row < config.rows[in.first]; ++row) {
    uint8_t *tile = tiles[in.first][row].data(), *memory = in.address + row * in.index;
    std::memcpy(loads ? tile : memory, loads ? memory : tile, config.rowBytes[in.first]);
  }
  ++(loads ? counted.loads : counted.stores);
}

void execute(int, siginfo_t*, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const Instruction in(registers);
  require(in.code == 0x490 || (config.palette == 1 && config.rows[in.first] > 0));
  switch (in.code) {
    case 0x490:  // tilerelease, ldtilecfg
      config = in.isOnTiles ? TileConfig{} : read<TileConfig>(in.address + in.index);
      tiles = {};
      break;
    case 0x493: tiles[in.first] = {}; break;          // tilezero
    case 0x4b2: move(in, false); break;               // tilestored
    case 0x4b3: move(in, true); break;                // tileloadd
    case 0x5c2: multiply(in, addBrainFloats); break;  // tdpbf16ps
    case 0x5e1: multiply(in, addBytes); break;        // tdpbusd
    default: require(false);
  }
  registers[REG_RIP] += in.length;
}
#else
void execute(int, siginfo_t*, void*) { require(false); }
#endif

}  // namespace

AmxEmulator::AmxEmulator() {
  counted = {};
  struct sigaction action{};
  action.sa_sigaction = execute;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, &previous_);
}

AmxEmulator::~AmxEmulator() { sigaction(SIGILL, &previous_, nullptr); }

AmxEmulator::Counts AmxEmulator::counts() { return counted; }

}  // namespace kiln::test
