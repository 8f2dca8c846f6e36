add_executable(codec_test chunk_test.cc)
target_link_libraries(codec_test PRIVATE ckptfast_codec check)
add_test(NAME codec COMMAND codec_test)
