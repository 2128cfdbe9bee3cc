#pragma once

#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

namespace kiln::cli {

/// Once a command has run for a second, keeps its activity and its time on the terminal's last line. Shows
/// nothing if stderr is no terminal.
class StatusLine {
 public:
  StatusLine();
  ~StatusLine();

  void set(std::string activity);
  /// Prints a line that stays.
  void print(const std::string& message);

 private:
  void refreshUntilStopped(const std::stop_token& stop);
  void erase();

  std::mutex mutex_;
  std::condition_variable_any sleeper_;
  std::string activity_;
  bool isShown_ = false;
  std::jthread refresher_;
};

}  // namespace kiln::cli
