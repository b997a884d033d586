# Each folder is a layer, and one target. It may include only the layers that it lists, which come
# before it. tests/project/test_layers.py checks that.

# PyTorch's headers cost each unit seconds, even precompiled. So the files of one folder are compiled
# as one unit, and their private names must differ.
function(layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.c ${name}/*.cpp)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
  add_library(slipstream_${name} OBJECT ${sources})
  set_target_properties(slipstream_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  list(TRANSFORM ARGN PREPEND slipstream_ OUTPUT_VARIABLE used)
  target_link_libraries(slipstream_${name} PUBLIC torch ${used})
endfunction()

layer(ops)
layer(ir ops)
add_subdirectory(kernels)
layer(runtime ops ir kernels)
layer(compile ops ir kernels runtime)
layer(saved ir runtime compile)
layer(library saved)
# No layer above this line knows Python.
layer(cpython)
layer(bridge ir runtime cpython)
layer(guards ir runtime cpython bridge)
layer(trace ir cpython guards)
layer(record ops ir runtime cpython bridge guards trace)
layer(backends ir runtime compile cpython bridge)
layer(replay ir runtime compile cpython bridge guards trace backends)
layer(entry ir runtime saved cpython bridge guards trace record backends replay)

set_source_files_properties(saved/checksum.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(slipstream_cpython PUBLIC Python::Module)

target_precompile_headers(slipstream_ops PRIVATE <ATen/core/Tensor.h>
                                                 <ATen/core/dispatch/Dispatcher.h>)
if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
  foreach(name ir runtime compile saved bridge backends replay)
    target_precompile_headers(slipstream_${name} REUSE_FROM slipstream_ops)
  endforeach()
endif()

# These see no class of PyTorch's that NDEBUG changes, so they can have Python's assertions.
if(CMAKE_BUILD_TYPE MATCHES "Debug|Sanitize")
  foreach(name cpython guards trace entry)
    target_compile_options(slipstream_${name} PRIVATE -UNDEBUG)
  endforeach()
  file(GLOB interpreter_sources record/models/*.cpp record/python/*.cpp)
  set_source_files_properties(${interpreter_sources} PROPERTIES COMPILE_OPTIONS -UNDEBUG)
endif()

# Object files do not pass from one target to the next, so whatever is linked names each layer.
set(python_free_layers slipstream_ops slipstream_ir slipstream_runtime slipstream_compile slipstream_saved
    PARENT_SCOPE)
set(python_layers slipstream_cpython slipstream_bridge slipstream_guards slipstream_trace
    slipstream_record slipstream_backends slipstream_replay slipstream_entry PARENT_SCOPE)
set(torch_runtime_dir "${torch_runtime_dir}" PARENT_SCOPE)
