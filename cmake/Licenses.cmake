# Puts into the wheel's metadata the licences of the libraries that are compiled into the extension.

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "from importlib.metadata import files; \
print(next(file.locate() for file in files('pybind11') if file.name == 'LICENSE'))"
  OUTPUT_VARIABLE pybind11_license OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

set(licenses "${SKBUILD_METADATA_DIR}/licenses")
install(FILES "${pybind11_license}" DESTINATION "${licenses}/pybind11")
install(FILES "${xxhash}/deps/xxhash/LICENSE" DESTINATION "${licenses}/xxhash")
# zstd offers a choice of two licences. This is the BSD one.
install(FILES "${zstandard}/zstd/LICENSE" DESTINATION "${licenses}/zstd")
