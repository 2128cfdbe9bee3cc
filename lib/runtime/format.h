// The payload: the end of a module, which holds its plan as flat tables, its GPU code and its weights.
//
// lib/link writes it and the runtime walks it. Positions count bytes from the payload's start, so it needs no
// relocation. A "cell" is an index into the frame, the array of int64 in which all scalars live.
#pragma once

#include <stdint.h>

#include "kiln/module.h"

namespace kiln::format {

constexpr uint64_t kMagic = 0x0a444f4d4e4c494b;  // "KILNMOD\n"
constexpr int64_t kVersion = 1;
constexpr int64_t kAlignment = 256;
constexpr int64_t kFingerprintBytes = 64;  ///< At the end of a separate file of weights.

template <typename T>
struct Table {
  int64_t position = 0;
  int64_t count = 0;
};
/// Followed by a zero, which `count` leaves out.
using Text = Table<char>;

enum class Opcode : int32_t {
  // frame[a] = frame[b] op frame[c]
  Add,
  Sub,
  Mul,
  Div,
  Mod,
  Min,
  Max,
  Eq,
  Lt,
  Le,
  And,
  Or,
  Select,        ///< frame[a] = frame[b] ? frame[c] : frame[d]
  Move,          ///< frame[a] = frame[b]
  Jump,          ///< To instruction a.
  JumpUnless,    ///< To instruction a, unless frame[b].
  Guard,         ///< guards[a] fails unless frame[b].
  Reserve,       ///< frame[b] bytes for storage a; keeps the contents if c.
  Launch,        ///< launches[a]
  Copy,          ///< frame[c] bytes to addresses[a] from addresses[b].
  Read,          ///< frame[a] = the c bytes at addresses[b].
  EndOperation,  ///< Operation a has its results.
  // For progress reports, in the units of kWholeRun.
  ExpectWork,  ///< Loops will add frame[a] to the run's work.
  EndTrip,     ///< A loop goes back over a units of work.
  EndTrips,    ///< It goes on past them.
  Draw,        ///< frame[a] = random bits, under the mask frame[b].
};

struct Instruction {
  Opcode opcode;
  int32_t a = 0, b = 0, c = 0, d = 0;
};

struct Address {
  int32_t storage;
  int32_t offsetCell;
};

struct Guard {
  Text message;
  Table<int32_t> valueCells;
};

constexpr int32_t kWholeRun = 1 << 30;

struct Launch {
  Table<Address> buffers;
  Table<int32_t> scalarCells;
  int32_t kernel, operation, blocksCell, sharedBytesCell;
  int32_t workBefore, workAfter;  ///< The estimated share of kWholeRun that is done by then, in a first trip.
};

enum class Place : int64_t { Input, Output, Weights, Arena, Slot, Texture, Prepared };

struct Storage {
  Place place;
  int64_t where;            ///< The number of the port, slot or texture, or an offset into any other place.
  int64_t bytes;            ///< From that offset, or of a texture's texels as floats.
  int64_t texelsInRow = 0;  ///< It may take only the top left corner of its texture.
};

/// An OpenCL image of RGBA texels.
struct Texture {
  int64_t width, height, bytesPerChannel;
  /// Where its texels lie in the weights, or -1 if it holds activations.
  int64_t contents = -1;
};

struct Dim {
  Text name;
  int64_t min, typical, max;
  int32_t cell;
  int32_t dependsOnData;
};

/// See kiln::Continuation.
struct Continuation {
  int32_t input = -1, axis = -1;
  int32_t spareCell = 0, isKeptCell = 0;
};

struct Port {
  Text name;
  Table<int64_t> shape;
  Table<Dim> dims;
  DLDataType dtype;
  int32_t storage;
  int64_t dependsOnData;
  Continuation continues;
};

struct Kernel {
  Text name;
  int64_t position;  ///< CPU: of its code, counted from `kiln_code_origin`.
  int64_t threadsPerBlock;
  int64_t flushesDenormals;  ///< CPU: whether it may take denormal numbers for zero.
};

enum class ImageFormat : int32_t { Cubin, Ptx, OpenClSource = 3 };

struct Image {
  Text bytes;
  Table<int32_t> kernels;
  ImageFormat format;
  int16_t architecture;
  int16_t oldestDriver;  ///< 12040 for that of CUDA 12.4.
};

struct Header {
  // Readers of any later version find these three where they are.
  uint64_t magic = kMagic;
  int64_t version = kVersion;
  Text metadata;

  Table<Text> cpuFeatures;
  Table<Port> inputs, outputs;
  Table<Storage> storages;
  Table<Texture> textures;
  Table<Kernel> kernels;
  Table<Image> images;

  Table<int64_t> frame;  ///< Its first contents. Cell 0 is the number of threads.
  /// Given the inputs' dims, checks what can be checked and works out the outputs' dims.
  Table<Instruction> shapeProgram;
  Table<Instruction> runProgram;
  Table<Guard> guards;
  Table<Launch> launches;
  Table<Address> addresses;
  Table<Text> faults;
  int64_t faultsOffset = 0;  ///< In the arena.

  int64_t arenaBytes = 0, slotCount = 0, operationCount = 0;
  int64_t mostArguments = 0;  ///< Of any launch.

  // Only the header at the payload's start has these.
  Table<Header> laterVariants;  ///< Plans for CPUs with more instructions, or for other GPUs.
  Table<char> weights;          ///< Of all variants.
  /// Unless this is empty, the weights are not here, but in a file that holds them and then this text.
  Text weightsFingerprint;
  Table<Table<char>> codeSections;  ///< What `Checksums::code` covers. Empty in a static library.

  Table<Instruction> setupProgram;  ///< Of each variant: runs once, when a context is created.
  int64_t mostSharedBytes = 0;      ///< CUDA: of any block.

  /// Unless this is 0, the file of the weights is the module's own, and they start here. That serves a DLL
  /// whose weights are more than Windows loads with it.
  int64_t weightsOffsetInFile = 0;
};

/// The last bytes before the weights.
struct Checksums {
  static constexpr uint64_t kMark = 0x324d55534e4c494b;  // "KILNSUM2"
  uint64_t mark = kMark;
  uint64_t code = 0;  ///< Of the sections of code and read-only data, in order.
  uint64_t weights = 0;
  uint64_t tables = 0;  ///< Of the payload, up to this field.
};

}  // namespace kiln::format
