// Runs every registered test, or those whose name contains the first argument.
#include "check.h"

#include <cstdio>
#include <cstring>
#include <utility>
#include <vector>

namespace {

auto& Tests() {
  static std::vector<std::pair<const char*, void (*)()>> tests;
  return tests;
}

}  // namespace

bool check::Register(const char* name, void (*body)()) {
  Tests().emplace_back(name, body);
  return true;
}

int main(int argc, char** argv) {
  int passed = 0;
  int failed = 0;
  for (const auto& [name, body] : Tests()) {
    if (argc > 1 && std::strstr(name, argv[1]) == nullptr) continue;
    try {
      body();
      ++passed;
    } catch (const std::exception& error) {
      std::printf("FAILED %s: %s\n", name, error.what());
      ++failed;
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed == 0 && passed > 0 ? 0 : 1;
}
