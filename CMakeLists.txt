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
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
include_directories(src)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER
      "${CMAKE_COMMAND}" -E env CCACHE_SLOPPINESS=pch_defines,time_macros "${CCACHE}")
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/Torch.cmake)

add_subdirectory(src/kernels)

# Everything that handles tensors. These files share one precompiled header of PyTorch's.
file(GLOB tensor_sources CONFIGURE_DEPENDS src/ir/*.cpp src/passes/*.cpp src/exec/tensor/*.cpp)
add_library(slipstream_tensor STATIC ${tensor_sources})
target_link_libraries(slipstream_tensor PUBLIC torch slipstream_kernels)
target_precompile_headers(slipstream_tensor PRIVATE
  <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h>)

if(SLIPSTREAM_TESTS)
  add_subdirectory(tests/cpp)
endif()
