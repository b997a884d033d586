# A library of operators, `torch.ops.type_checks`, that the tests beside it load into Python.
add_library(type_checks MODULE audit.cpp library.cpp variations.cpp)
target_link_libraries(type_checks PRIVATE slipstream_ops)
set_target_properties(type_checks PROPERTIES
  PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/python" UNITY_BUILD ON)
if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
  # A precompiled header is only valid under the definitions that made it.
  set_target_properties(type_checks PROPERTIES DEFINE_SYMBOL "")
  target_precompile_headers(type_checks REUSE_FROM slipstream_ops)
endif()
