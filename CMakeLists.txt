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
# GCC takes the files of a unity build for headers.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
include_directories(src)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER
      "${CMAKE_COMMAND}" -E env CCACHE_SLOPPINESS=pch_defines,time_macros "${CCACHE}")
endif()

include(cmake/Python.cmake)
include(cmake/Torch.cmake)

add_subdirectory(src)

Python_add_library(_core MODULE WITH_SOABI)
target_link_libraries(_core PRIVATE ${python_free_layers} ${python_layers} torch_python)

# The build folder holds an importable package, whose Python files are links to the sources.
set(package "${PROJECT_BINARY_DIR}/python/slipstream")
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}")
file(CONFIGURE OUTPUT "${package}/_build.py" CONTENT "TORCH_VERSION = \"${TORCH_VERSION}\"\n")
file(GLOB package_files CONFIGURE_DEPENDS python/slipstream/*.py*)
foreach(source IN LISTS package_files)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK "${source}" "${package}/${name}" SYMBOLIC)
endforeach()

# The library for C and C++, laid out in the package as it is installed.
add_library(slipstream SHARED)
target_link_libraries(slipstream PRIVATE ${python_free_layers} slipstream_library)
file(REAL_PATH "${TORCH_PACKAGE_LIBRARIES}/../.." site_packages)
file(RELATIVE_PATH to_torch "${site_packages}/slipstream/lib" "${TORCH_LIBRARIES}")
set_target_properties(slipstream PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}/lib"
                                            INSTALL_RPATH "$ORIGIN/${to_torch}")
add_dependencies(_core slipstream)
configure_file(src/library/slipstream.h "${package}/include/slipstream.h" COPYONLY)
set(torch_libraries "${TORCH_LIBRARIES}")
configure_file(cmake/SlipstreamConfig.cmake.in "${package}/cmake/SlipstreamConfig.cmake" @ONLY)
set(torch_libraries "\${slipstream_package}/lib/${to_torch}")
configure_file(cmake/SlipstreamConfig.cmake.in installed/SlipstreamConfig.cmake @ONLY)
install(TARGETS slipstream LIBRARY DESTINATION slipstream/lib)
install(DIRECTORY "${package}/include" DESTINATION slipstream)
install(FILES "${PROJECT_BINARY_DIR}/installed/SlipstreamConfig.cmake" DESTINATION slipstream/cmake)

# PyTorch is imported first, so its libraries are loaded and the extension needs no path to them.
install(TARGETS _core LIBRARY DESTINATION slipstream)
install(FILES "${package}/_build.py" DESTINATION slipstream)

if(SLIPSTREAM_TESTS)
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/ops)
  # For clang-tidy to find. benchmarks/shares.py builds it for the machine that it runs on.
  add_executable(peaks EXCLUDE_FROM_ALL benchmarks/peaks.cpp)
  # These have projects of their own, which use the installed package.
  add_library(clients OBJECT EXCLUDE_FROM_ALL examples/embed/act.cpp tests/saved/driver/driver.cpp
                                              benchmarks/shipping/time_calls.cpp)
  target_include_directories(clients PRIVATE src/library)
  target_link_libraries(clients PRIVATE torch)
endif()
