#include "test/random/random_data.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "lib/module/inputs.h"

namespace kiln::test {
namespace {

Ints drawBox(const Ints& shape, bool isOneElement, std::mt19937& random) {
  Ints places = {0};
  for (const int64_t extent : shape) {
    const auto first = static_cast<int64_t>(random() % extent);
    const int64_t length = isOneElement ? 1 : 1 + static_cast<int64_t>(random() % (extent - first));
    Ints finer;
    for (const int64_t place : places) {
      for (int64_t i = first; i < first + length; ++i) finer.push_back(place * extent + i);
    }
    places = std::move(finer);
  }
  return places;
}

}  // namespace

Tensor drawData(Texture texture, const Ints& shape, std::mt19937& random) {
  const Tensor noise = seededTensor(DType::F32, shape, random());
  if (texture == Texture::Noise) return noise;
  Tensor data(DType::F32, shape);
  for (int64_t i = 0; texture == Texture::Flat && i < data.size(); ++i) data.setDouble(i, noise.getDouble(0));
  for (uint64_t boxes = 1 + random() % 3; boxes > 0; --boxes) {
    const Ints box = drawBox(shape, false, random);
    for (const int64_t i : box)
      data.setDouble(i,
                     texture == Texture::Mask ? 1 : noise.getDouble(texture == Texture::Flat ? box[0] : i));
  }
  return data;
}

Ints drawPlaces(const Ints& shape, std::mt19937& random) { return drawBox(shape, random() % 2 == 0, random); }

double drawOutlier(std::mt19937& random) {
  constexpr std::array<double, 8> kOutliers = {NAN, NAN, INFINITY, -INFINITY, 3.4e38, 1e7, -9999, -32768};
  return kOutliers[random() % kOutliers.size()];
}

Tensor withValueAt(const Tensor& data, const Ints& places, double value) {
  Tensor result(data.dtype(), data.shape());
  std::copy_n(data.bytes(), data.byteSize(), result.bytes());
  for (const int64_t place : places) result.setDouble(place, value);
  return result;
}

}  // namespace kiln::test
