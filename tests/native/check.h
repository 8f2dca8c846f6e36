// A minimal test harness, so that the C++ tests need nothing but a compiler.
#pragma once

#include <stdexcept>
#include <string>

namespace check {

bool Register(const char* name, void (*body)());

[[noreturn]] inline void Fail(const char* file, int line, const char* condition) {
  throw std::logic_error(std::string(file) + ":" + std::to_string(line) + ": " + condition);
}

}  // namespace check

#define TEST(name)                                                    \
  static void name();                                                 \
  static const bool name##_registered = check::Register(#name, name); \
  static void name()

#define CHECK(...) ((__VA_ARGS__) ? void() : check::Fail(__FILE__, __LINE__, #__VA_ARGS__))
