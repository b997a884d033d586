# This program plans and runs graphs, and does not link Python.
file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(slipstream_tests ${test_sources})
target_include_directories(slipstream_tests PRIVATE .)
target_link_libraries(slipstream_tests PRIVATE ${python_free_layers})
target_link_directories(slipstream_tests PRIVATE "${torch_runtime_dir}")
if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
  target_precompile_headers(slipstream_tests REUSE_FROM slipstream_ops)
endif()

# A precompiled header is only valid under the flags that made it, and CMake would give an
# executable -fPIE where the library has -fPIC.
set_target_properties(slipstream_tests PROPERTIES POSITION_INDEPENDENT_CODE OFF)
target_compile_options(slipstream_tests PRIVATE ${CMAKE_CXX_COMPILE_OPTIONS_PIC})
