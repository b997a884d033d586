cmake_minimum_required(VERSION 3.24)
project(slipstream LANGUAGES C CXX)

option(SLIPSTREAM_TESTS "Build the C++ tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_C_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(sanitizers "-fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all")
foreach(language C CXX)
  set(CMAKE_${language}_FLAGS_DEBUG "-O0 -g -D_GLIBCXX_ASSERTIONS")
  set(CMAKE_${language}_FLAGS_SANITIZE
      "-Og -g1 -D_GLIBCXX_ASSERTIONS -fno-omit-frame-pointer ${sanitizers}")
endforeach()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-plt)
include_directories(src)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER
      "${CMAKE_COMMAND}" -E env CCACHE_SLOPPINESS=pch_defines,time_macros "${CCACHE}")
endif()

include(cmake/Python.cmake)
include(cmake/Torch.cmake)

add_subdirectory(src/kernels)

# Everything that handles tensors. These files share one precompiled header of PyTorch's.
file(GLOB tensor_sources CONFIGURE_DEPENDS src/ir/*.cpp src/passes/*.cpp src/exec/tensor/*.cpp)
add_library(slipstream_tensor STATIC ${tensor_sources})
target_link_libraries(slipstream_tensor PUBLIC torch slipstream_kernels)
target_precompile_headers(slipstream_tensor PRIVATE
  <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h>)

# The files that need both Python's headers and PyTorch's.
set(bridging_sources
  src/bridge/registrations.cpp src/bridge/thread_state.cpp src/bridge/torch_objects.cpp
  src/exec/backend.cpp src/exec/digest.cpp src/exec/handlers.cpp src/exec/leap_writer.cpp
  src/exec/leaps.cpp src/exec/replay.cpp
  src/exec/script.cpp src/exec/trace.cpp src/exec/warnings.cpp src/exec/witness.cpp
  src/record/effects.cpp src/record/tape.cpp src/record/tape_autograd.cpp
  src/record/tape_indexing.cpp src/record/tape_kernels.cpp src/record/tape_numbers.cpp
  src/record/trimmer.cpp)
list(TRANSFORM bridging_sources PREPEND "${PROJECT_SOURCE_DIR}/")
add_library(slipstream_bridging OBJECT ${bridging_sources})
target_link_libraries(slipstream_bridging PRIVATE torch Python::Module)
if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
  target_precompile_headers(slipstream_bridging REUSE_FROM slipstream_tensor)
endif()

file(GLOB_RECURSE python_sources CONFIGURE_DEPENDS
  src/cpython/*.c src/cpython/*.cpp src/entry/*.cpp src/guards/*.cpp src/record/*.cpp)
list(REMOVE_ITEM python_sources ${bridging_sources})
Python_add_library(_core MODULE WITH_SOABI ${python_sources})
target_link_libraries(_core PRIVATE slipstream_bridging slipstream_tensor torch_python)
# These files see no class of PyTorch's that NDEBUG changes, so they can have Python's assertions.
target_compile_options(_core PRIVATE $<$<CONFIG:Debug,Sanitize>:-UNDEBUG>)
target_precompile_headers(_core PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:${PROJECT_SOURCE_DIR}/src/record/precompiled.h>")

# The build folder holds an importable package, whose Python files are links to the sources.
set(package "${PROJECT_BINARY_DIR}/python/slipstream")
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}")
file(CONFIGURE OUTPUT "${package}/_build.py" CONTENT "TORCH_VERSION = \"${TORCH_VERSION}\"\n")
file(GLOB package_files CONFIGURE_DEPENDS python/slipstream/*.py*)
foreach(source IN LISTS package_files)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK "${source}" "${package}/${name}" SYMBOLIC)
endforeach()

# PyTorch is imported first, so its libraries are loaded and the extension needs no path to them.
install(TARGETS _core LIBRARY DESTINATION slipstream)
install(FILES "${package}/_build.py" DESTINATION slipstream)

if(SLIPSTREAM_TESTS)
  add_subdirectory(tests/cpp)
  # For clang-tidy to find. benchmarks/shares.py builds it for the machine that it runs on.
  add_executable(peaks EXCLUDE_FROM_ALL benchmarks/peaks.cpp)
endif()
