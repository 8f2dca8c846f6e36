add_library(check STATIC check.cc)
target_include_directories(check PUBLIC .)

add_subdirectory(codec)
if(CMAKE_CROSSCOMPILING)
  return()
endif()

add_executable(pipeline_test
  io/file_test.cc io/page_chooser_test.cc pipeline/auto_compression_test.cc
  pipeline/transfer_test.cc)
target_link_libraries(pipeline_test PRIVATE check ckptfast_core)
add_test(NAME pipeline COMMAND pipeline_test)

# The nvidia-cuda-runtime wheel has the real header.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sysconfig; print(sysconfig.get_path('purelib'))"
  OUTPUT_VARIABLE packages OUTPUT_STRIP_TRAILING_WHITESPACE)
find_path(CUDA_HEADER_DIR cuda.h REQUIRED
  HINTS "${packages}/nvidia/cu13/include" "${packages}/nvidia/cuda_runtime/include"
  PATHS /usr/local/cuda/include)

# It takes the real driver's name, so the engine's dlopen finds it already loaded.
file(GLOB fake_sources CONFIGURE_DEPENDS device/fake_*.cc)
add_library(fake_driver SHARED ${fake_sources})
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_compile_options(fake_driver PRIVATE -Wno-unknown-pragmas)  # The kernel's are for NVRTC.
target_include_directories(fake_driver PUBLIC . PRIVATE "${PROJECT_SOURCE_DIR}/csrc")
target_include_directories(fake_driver SYSTEM PUBLIC "${CUDA_HEADER_DIR}")
target_link_libraries(fake_driver PRIVATE ${CMAKE_DL_LIBS})

add_executable(cuda_test device/cuda_test.cc device/hasher_test.cc device/prototypes.cc)
target_link_libraries(cuda_test PRIVATE check ckptfast_core fake_driver)
add_test(NAME cuda COMMAND cuda_test)

add_executable(rules_test device/rules_test.cc)
target_link_libraries(rules_test PRIVATE check fake_driver)
add_test(NAME rules COMMAND rules_test)
