// Sinks and sources over local files. Both work on their own copy of the descriptor.
#pragma once

#include <cstdint>
#include <memory>

#include "io/sink.h"
#include "io/source.h"

namespace ckptfast {

// kDirect falls back to the page cache where the file system rejects O_DIRECT.
enum class IoMode : uint8_t { kBuffered, kDirect, kAuto };

// `fd` is an empty file. Syncing it is left to the caller. `expected_size` is only a hint.
// kAuto is O_DIRECT on any file system that has a disk or a network behind it.
std::unique_ptr<Sink> OpenFileSink(int fd, IoMode mode, uint64_t expected_size);

// `fd` is a file on tmpfs, whose old bytes are written over or cut off. `memory` maps it from its
// start, must outlive the sink, and need not hold all that is appended. The first `ready` bytes are
// allocated and mapped already.
std::unique_ptr<Sink> OpenMappedSink(int fd, MutableBytes memory, size_t ready);

// Under kAuto, Read uses O_DIRECT for all but small reads. ReadCached never does.
std::unique_ptr<Source> OpenFileSource(int fd, IoMode mode);

void WriteOrThrow(int fd, Bytes bytes, uint64_t offset);

// Whether the file is on tmpfs or ramfs.
bool InMemory(int fd);

}  // namespace ckptfast
