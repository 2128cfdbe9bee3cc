#include "tools/cli/status_line.h"

#include <fmt/core.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <utility>

#include "lib/support/signals.h"

namespace kiln::cli {

using namespace std::chrono_literals;

StatusLine::StatusLine() {
  const char* terminal = std::getenv("TERM");
  if (isatty(STDERR_FILENO) == 0 || (terminal != nullptr && std::string_view(terminal) == "dumb")) return;
  const DeferredSignals inheritedByTheThread;
  refresher_ = std::jthread([this](const std::stop_token& stop) { refreshUntilStopped(stop); });
}

StatusLine::~StatusLine() {
  refresher_ = {};
  erase();
}

void StatusLine::set(std::string activity) {
  const std::scoped_lock lock(mutex_);
  activity_ = std::move(activity);
}

void StatusLine::print(const std::string& message) {
  const std::scoped_lock lock(mutex_);
  erase();
  fmt::print(stderr, "{}\n", message);
}

void StatusLine::refreshUntilStopped(const std::stop_token& stop) {
  const auto start = std::chrono::steady_clock::now();
  const auto isStopped = [&] { return stop.stop_requested(); };
  std::unique_lock lock(mutex_);
  for (auto pause = 1000ms; !sleeper_.wait_for(lock, stop, pause, isStopped); pause = 200ms) {
    fmt::print(stderr, "\r\033[K{} s: {}", (std::chrono::steady_clock::now() - start) / 1s, activity_);
    isShown_ = true;
  }
}

void StatusLine::erase() {
  if (std::exchange(isShown_, false)) fmt::print(stderr, "\r\033[K");
}

}  // namespace kiln::cli
