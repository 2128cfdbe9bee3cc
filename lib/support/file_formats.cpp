#include "lib/support/file_formats.h"

#include <strings.h>

#include <algorithm>

#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

struct Format {
  const char *description, *extensions;
};

constexpr Format kFormats[] = {
    {"a Linux library", ".so .a"},
    {"a Windows binary", ".dll .lib .exe .pyd .obj"},
    {"a macOS binary", ".dylib .framework .bundle"},
    {"another kind of binary", ".o .wasm .bc .cubin .fatbin .hex .uf2 .jar .aar .apk .whl .deb"},
    {"source code", ".c .cc .cpp .cu .cl .ptx .ll .s .py .js"},
    {"a model", ".onnx .ort .tflite .engine .plan .gguf .mlmodel .pte"},
    {"an archive", ".zip .tar .gz .tgz .bz2 .xz .zst .7z"},
    {"a NumPy file", ".npy .npz"},
    {"another format of arrays",
     ".pb .pt .pth .safetensors .pkl .h5 .hdf5 .mat .zarr .nc .b2nd .parquet .raw"},
    {"a medical image", ".nii .nrrd .nhdr .mha .mhd .dcm .mgz .mgh .hdr .img .mrc .vtk .vti"},
    {"an image", ".png .jpg .jpeg .tif .tiff .bmp .gif .webp .exr .ppm .pgm .svg .pdf"},
    {"sound or video", ".wav .flac .mp3 .mp4 .avi .mkv"},
    {"text", ".txt .csv .tsv .json .jsonl .yaml .yml .xml .html"},
};

}  // namespace

bool hasExtension(std::string_view path, std::string_view extension) {
  return path.size() >= extension.size() &&
         strncasecmp(path.data() + path.size() - extension.size(), extension.data(), extension.size()) == 0;
}

void requireHonestName(const std::string& path, std::string_view contents,
                       const std::vector<std::string>& written) {
  for (const auto& [description, extensions] : kFormats) {
    for (const std::string& extension : split(extensions, ' ')) {
      if (!hasExtension(path, extension) || std::ranges::count(written, extension) > 0) continue;
      fail("cannot save {} as {}, which names {}; end '{}' in {}", contents, extension, description, path,
           join(written, " or "));
    }
  }
}

}  // namespace kiln
