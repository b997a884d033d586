# Defines the target Slipstream::slipstream, the library that runs saved programs. It finds PyTorch's
# libraries by itself.
add_library(Slipstream::slipstream SHARED IMPORTED)
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH slipstream_package)
set_target_properties(Slipstream::slipstream PROPERTIES
  IMPORTED_LOCATION "${slipstream_package}/lib/libslipstream.so"
  INTERFACE_INCLUDE_DIRECTORIES "${slipstream_package}/include")
