#include "lib/module/tensor_files.h"

#include <gmock/gmock.h>

#include "lib/module/inputs.h"
#include "lib/module/npy.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/output_file.h"
#include "lib/support/temporary_folder.h"

namespace kiln {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::string npy(const std::string& header, const std::string& data) {
  return "\x93NUMPY\1\0"s + static_cast<char>(header.size()) + '\0' + header + data;
}

std::string fixture(const std::string& name) {
  return std::getenv("KILN_SOURCE_DIR") + "/test/module/"s + name;
}

TEST(TensorFiles, ReadsBigEndianColumnMajor) {
  const Tensor tensor = parseNpy(
      npy("{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }", "\0\1\0\4\0\2\0\5\0\3\1\6"s));
  EXPECT_THAT(tensor.shape(), ElementsAre(2, 3));
  EXPECT_THAT(tensor.toInts(), ElementsAre(1, 2, 3, 4, 5, 262));
}

TEST(TensorFiles, RefusesWhatItCannotRead) {
  const auto parse = [](const char* type, const char* shape) {
    return [=] {
      parseNpy(
          npy(fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': {}}}", type, shape), "1234"));
    };
  };
  EXPECT_THAT(parse("<c8", "()"), ThrowsMessage<UserError>(HasSubstr("NumPy type")));
  EXPECT_THAT(parse("<f4", "(99999999999,)"), ThrowsMessage<UserError>(HasSubstr("cut short")));
  EXPECT_THAT(parse("<f4", "(x,)"), ThrowsMessage<UserError>(HasSubstr("damaged")));
}

// numpy.savez_compressed(path, a=numpy.arange(6, dtype="f4").reshape(2, 3), b=numpy.array(True))
TEST(TensorFiles, ReadsWhatNumPyDeflated) {
  EXPECT_EQ(readTensorFile(fixture("deflated.npz"), "a"),
            Tensor::ofInts(DType::F32, {2, 3}, {0, 1, 2, 3, 4, 5}));
  EXPECT_EQ(readTensorFile(fixture("deflated.npz"), "b"), Tensor::ofInts(DType::Bool, {}, {1}));
}

TEST(TensorFiles, ACutArchiveIsAnError) {
  const TemporaryFolder folder;
  const std::string whole = readFile(fixture("deflated.npz"));
  for (size_t size = 0; size < whole.size() - 2; size += 3) {
    writeFile(folder.file("cut.npz"), whole.substr(0, size));
    EXPECT_THROW(readNpz(folder.file("cut.npz")), UserError) << size;
  }
}

TEST(TensorFiles, EveryTypeAndNameSurvivesAnArchive) {
  std::vector<NamedTensor> written = {{"empty", Tensor(DType::F32, {0, 2})}};
  for (int code = 0; code < static_cast<int>(DType::Index); ++code) {
    const auto dtype = static_cast<DType>(code);
    written.push_back({fmt::format("/é {}:0.npy", nameOf(dtype)), seededTensor(dtype, {3, 4}, code)});
  }
  const TemporaryFolder folder;
  writeNpz(folder.file("all.npz"), written);
  const std::vector<NamedTensor> read = readNpz(folder.file("all.npz"));
  ASSERT_EQ(read.size(), written.size());
  for (size_t i = 0; i < read.size(); ++i) {
    EXPECT_EQ(read[i].name, written[i].name);
    EXPECT_EQ(narrowedTo(written[i].tensor.dtype(), read[i].tensor), written[i].tensor) << read[i].name;
  }
}

TEST(Inputs, MissingOnesFollowTheGivenSizes) {
  const DimInfo batch = {"batch", 1, 4, 9}, length = {"length", 1, 7, 9};
  const std::vector<PortInfo> ports = {{"a", DType::F32, {batch}}, {"b", DType::I64, {batch, length}}};
  EXPECT_THAT(completeInputs(ports, {Tensor(DType::F32, {2}), std::nullopt})[1].shape(), ElementsAre(2, 7));
  EXPECT_THAT(completeInputs(ports, {})[1].shape(), ElementsAre(4, 7));
}

}  // namespace
}  // namespace kiln
