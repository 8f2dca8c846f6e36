# Defines the targets ckptfast_zstd and ckptfast_xxhash.
#
# Each uses the system's library where its header exists. Otherwise it is built from a pinned Python
# source distribution, so that a compiler and a package index are all that an install needs.

set(CKPTFAST_SOURCES_DIR "$ENV{CKPTFAST_SOURCES_DIR}" CACHE PATH
    "Folder that holds (or will cache) the zstandard and xxhash source archives")
option(CKPTFAST_SYSTEM_LIBRARIES "Use the system's zstd and xxHash where present" ON)

function(ckptfast_unpack name version sha256 out)
  set(folder "${CKPTFAST_SOURCES_DIR}")
  if(NOT folder)
    set(folder "${CMAKE_BINARY_DIR}/downloads")
  endif()
  set(archive "${folder}/${name}-${version}.tar.gz")
  if(NOT EXISTS "${archive}")
    message(STATUS "Downloading the ${name} ${version} sources")
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -m pip download --no-deps --no-binary ${name}
              --dest "${folder}" ${name}==${version}
      RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
    if(failed)
      message(FATAL_ERROR "${log}\nCould not download ${name} ${version}. To build offline, put "
                          "${name}-${version}.tar.gz in a folder and set CKPTFAST_SOURCES_DIR to it.")
    endif()
  endif()
  file(SHA256 "${archive}" found)
  if(NOT found STREQUAL sha256)
    message(FATAL_ERROR "${archive} has SHA-256 ${found}, not ${sha256}. Delete it and try again.")
  endif()
  set(root "${CMAKE_BINARY_DIR}/sources/${name}-${version}")
  if(NOT EXISTS "${root}")
    file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${CMAKE_BINARY_DIR}/sources")
  endif()
  set(${out} "${root}" PARENT_SCOPE)
endfunction()

if(CKPTFAST_SYSTEM_LIBRARIES AND NOT CMAKE_CROSSCOMPILING)
  find_path(ZSTD_INCLUDE_DIR zstd.h)
  # The shared library only: distributions' static archives are not position-independent.
  find_library(ZSTD_LIBRARY libzstd${CMAKE_SHARED_LIBRARY_SUFFIX})
  find_path(XXHASH_INCLUDE_DIR xxhash.h)
endif()

if(ZSTD_INCLUDE_DIR AND ZSTD_LIBRARY)
  add_library(ckptfast_zstd INTERFACE)
  target_include_directories(ckptfast_zstd SYSTEM INTERFACE "${ZSTD_INCLUDE_DIR}")
  target_link_libraries(ckptfast_zstd INTERFACE "${ZSTD_LIBRARY}")
else()
  ckptfast_unpack(zstandard 0.26.0
    f8512a3ab00919f3a0352a02478b342bf33f6e71909a07e68a30a87b16c96471 zstandard)
  add_library(ckptfast_zstd STATIC "${zstandard}/zstd/zstd.c")
  target_include_directories(ckptfast_zstd SYSTEM PUBLIC "${zstandard}/zstd")
  target_compile_options(ckptfast_zstd PRIVATE -O2 -w -fno-sanitize=all)
endif()

# xxHash is used as a header, compiled once for each instruction set.
add_library(ckptfast_xxhash INTERFACE)
if(XXHASH_INCLUDE_DIR)
  target_include_directories(ckptfast_xxhash SYSTEM INTERFACE "${XXHASH_INCLUDE_DIR}")
else()
  ckptfast_unpack(xxhash 4.1.0
    c9b288e4c1f5dae54417bc8a05e6f6daf505783d916b4783f4dd2f2e7d5db486 xxhash)
  target_include_directories(ckptfast_xxhash SYSTEM INTERFACE "${xxhash}/deps/xxhash")
endif()
