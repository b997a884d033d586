file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(slipstream_tests main.cpp numeric.cpp ${test_sources})
target_link_libraries(slipstream_tests PRIVATE slipstream_tensor)
target_link_directories(slipstream_tests PRIVATE "${torch_runtime_dir}")
if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
  target_precompile_headers(slipstream_tests REUSE_FROM slipstream_tensor)
endif()

# A precompiled header is only valid under the flags that made it, and CMake would give an
# executable -fPIE where the library has -fPIC.
set_target_properties(slipstream_tests PROPERTIES POSITION_INDEPENDENT_CODE OFF)
target_compile_options(slipstream_tests PRIVATE ${CMAKE_CXX_COMPILE_OPTIONS_PIC})
