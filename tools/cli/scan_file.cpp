#include "tools/cli/scan_file.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/text.h"

namespace kiln::cli {
namespace {

using Json = nlohmann::ordered_json;

/// An object whose keys are all known, since a misspelt one would leave a step out in silence.
class Fields {
 public:
  Fields(const Json& object, const std::vector<std::string>& keys) : object_(object) {
    if (!object.is_object()) fail("expected an object, and found {}", object.dump());
    for (const auto& [key, value] : object.items()) {
      if (std::ranges::count(keys, key) == 0)
        fail("there is no key {} (the keys are {}){}", quote(key), join(keys, ", "), suggestion(key, keys));
    }
  }

  /// Calls `take` with the key's value, if it is there.
  void with(const std::string& key, const std::function<void(const Json&)>& take) const {
    if (!object_.contains(key)) return;
    withContext(quote(key), [&] { take(object_.at(key)); });
  }

 private:
  const Json& object_;
};

void expect(bool holds, std::string_view what, const Json& found) {
  if (!holds) fail("expected {}, and found {}", what, found.dump());
}

double number(const Json& value) {
  expect(value.is_number(), "a number", value);
  return value;
}

double positive(const Json& value) {
  expect(number(value) > 0, "a number above zero", value);
  return value;
}

int64_t natural(const Json& value) {
  expect(value.is_number_unsigned() && value <= UINT32_MAX, "a whole number", value);
  return value;
}

template <typename Read>
auto listOf(const Json& values, Read read) {
  expect(values.is_array() && !values.empty(), "a list", values);
  std::vector<decltype(read(values))> list;
  for (const Json& value : values) list.push_back(read(value));
  return list;
}

template <typename T>
T oneOf(const Json& value, const std::vector<std::pair<Json, T>>& choices) {
  const auto found = std::ranges::find(choices, value, &std::pair<Json, T>::first);
  expect(found != choices.end(),
         join(choices, " or ", [](const auto& choice) { return choice.first.dump(); }), value);
  return found->second;
}

Normalization normalizationFrom(const Json& object) {
  using enum Normalization::Source;
  const Fields fields(object, {"clip", "shift", "scale", "normalize"});
  Normalization channel;
  fields.with("clip", [&](const Json& value) {
    const std::vector<double> limits = listOf(value, number);
    expect(limits.size() == 2 && limits[0] <= limits[1], "[lowest, highest]", value);
    channel.low = limits[0], channel.high = limits[1];
  });
  fields.with("shift", [&](const Json& value) { channel.shift = number(value); });
  fields.with("scale", [&](const Json& value) { channel.scale = positive(value); });
  fields.with("normalize", [&](const Json& value) {
    if (object.contains("shift") || object.contains("scale"))
      fail("it finds the shift and the scale; leave those out");
    channel.source = oneOf<Normalization::Source>(
        value, {{"zscore", ZScore}, {"masked_zscore", MaskedZScore}, {"min_max", MinMax}});
  });
  return channel;
}

void readResampling(const Json& object, const std::vector<std::pair<Json, int>>& orders,
                    Resampling& resampling) {
  using enum Resampling::ThickSlices;
  const Fields fields(object, {"order", "thick_slices", "ratio", "library"});
  fields.with("order", [&](const Json& value) { resampling.order = oneOf(value, orders); });
  fields.with("thick_slices", [&](const Json& value) {
    resampling.thickSlices =
        oneOf<Resampling::ThickSlices>(value, {{"never", Never}, {"by_ratio", ByRatio}, {"always", Always}});
  });
  fields.with("ratio", [&](const Json& value) { resampling.ratio = positive(value); });
  fields.with("library", [&](const Json& value) {
    resampling.positionType = oneOf<DType>(value, {{"scipy", DType::F64}, {"torch", DType::F32}});
  });
}

/// The keys that only kiln-segment reads.
void checkFileKeys(const Fields& fields) {
  fields.with("labels", [](const Json& labels) {
    expect(labels.is_object(), "each name with its label, or with a list of labels", labels);
    for (const Json& values : labels) listOf(values.is_array() ? values : Json::array({values}), natural);
  });
  fields.with("reader", [](const Json& value) { oneOf<bool>(value, {{"itk", true}, {"nibabel", true}}); });
  fields.with("orientation",
              [](const Json& value) { oneOf<bool>(value, {{"stored", true}, {"RAS", true}}); });
}

ScanOptions optionsFrom(const Json& root) {
  const Fields fields(root, {"channels", "transpose", "crop", "spacing", "to_network", "to_scan", "regions",
                             "labels", "reader", "orientation"});
  ScanOptions options;
  fields.with("channels", [&](const Json& value) { options.channels = listOf(value, normalizationFrom); });
  if (options.channels.empty()) fail("it lacks \"channels\", which says how to normalise each");
  fields.with("transpose", [&](const Json& value) {
    expect(std::ranges::is_permutation(listOf(value, natural), options.transpose), "0, 1 and 2 in some order",
           value);
    options.transpose = listOf(value, natural);
  });
  fields.with("crop",
              [&](const Json& value) { options.crop = oneOf<bool>(value, {{true, true}, {false, false}}); });
  fields.with("spacing", [&](const Json& value) { options.spacing = listOf(value, positive); });
  fields.with("to_network",
              [&](const Json& value) { readResampling(value, {{0, 0}, {1, 1}, {3, 3}}, options.toNetwork); });
  fields.with("to_scan", [&](const Json& value) { readResampling(value, {{0, 0}, {1, 1}}, options.toScan); });
  fields.with("regions", [&](const Json& value) { options.regions = listOf(value, natural); });
  checkFileKeys(fields);
  return options;
}

}  // namespace

ScanFile::ScanFile(const std::string& path) {
  const std::string contents = readFile(path);
  withContext("--scan " + path, [&] {
    Json root;
    try {
      root = Json::parse(contents);
    } catch (const Json::exception& error) {
      fail("it is not JSON: {}", error.what());
    }
    options = optionsFrom(root);
    text = root.dump();
  });
}

}  // namespace kiln::cli
