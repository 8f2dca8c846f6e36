add_library(check STATIC check.cc)
target_include_directories(check PUBLIC .)

add_subdirectory(codec)
