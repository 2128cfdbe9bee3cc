// The mark lists the channels, and then the lengths of the runs of real and unreal taps in turn, with
// the outputs innermost.
#include "lib/graph/real_taps.h"

#include "lib/graph/window.h"
#include "lib/support/error.h"

namespace kiln {
namespace {

int64_t elementAt(int64_t position, const Tensor& real) {
  const int64_t outputs = real.shape()[0];
  return position % outputs * (real.size() / outputs) + position / outputs;
}

}  // namespace

void setRealTaps(Node& conv, const Tensor& real) {
  Ints list = {real.shape()[1], 0};
  for (int64_t position = 0; position < real.size(); ++position) {
    const bool isRunReal = list.size() % 2 == 0;
    if ((real.getInt(elementAt(position, real)) != 0) != isRunReal) list.push_back(0);
    ++list.back();
  }
  if (list.size() > 2) conv.marks.realTaps = std::move(list);
}

std::optional<Tensor> realTapsOf(const Node& conv) {
  const Ints& list = conv.marks.realTaps;
  if (list.empty()) return std::nullopt;
  Tensor real(DType::Bool, joined({conv.output()->shape()[1].value(), list.at(0)}, Window::of(conv).filter));
  int64_t position = 0;
  for (size_t run = 1; run < list.size(); ++run) {
    KILN_CHECK(list[run] >= 0 && list[run] <= real.size() - position);
    for (const int64_t end = position + list[run]; position < end; ++position)
      real.setInt(elementAt(position, real), static_cast<int64_t>(run % 2));
  }
  return real;
}

}  // namespace kiln
