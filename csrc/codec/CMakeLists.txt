add_library(ckptfast_codec STATIC chunk.cc)
target_include_directories(ckptfast_codec PUBLIC ..)
target_link_libraries(ckptfast_codec PRIVATE ckptfast_zstd ckptfast_xxhash)
