add_subdirectory(codec)

add_library(ckptfast_core STATIC
  device/driver.cc device/copy_streams.cc device/hasher.cc
  io/file_sink.cc io/file_source.cc io/mapped_sink.cc io/mapping.cc
  pipeline/auto_compression.cc pipeline/conversion.cc pipeline/host_buffer.cc pipeline/mean.cc
  pipeline/reader.cc pipeline/snapshot.cc pipeline/strided.cc pipeline/worker_pool.cc
  pipeline/writer.cc)
target_link_libraries(ckptfast_core PUBLIC ckptfast_codec Threads::Threads ${CMAKE_DL_LIBS})

if(CKPTFAST_PYTHON)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
                  OUTPUT_VARIABLE pybind11_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_native NO_EXTRAS
                      bindings/hashes.cc bindings/module.cc bindings/signals.cc bindings/timing.cc
                      bindings/transfers.cc)
  target_link_libraries(_native PRIVATE ckptfast_core)
  target_link_options(_native PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/bindings/exports.map")
  install(TARGETS _native LIBRARY DESTINATION ckptfast)
endif()
