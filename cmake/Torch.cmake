# Defines the target `torch` and TORCH_VERSION from the PyTorch that Python_EXECUTABLE imports.
# find_package(Torch) is avoided: it demands a CUDA toolkit whenever the wheel is a CUDA build.

execute_process(
  COMMAND "${Python_EXECUTABLE}" -W ignore -c [[
import torch
from torch.utils import cpp_extension as ext
print(torch.__version__, int(torch.compiled_with_cxx11_abi()), sep="\n")
print(";".join(ext.include_paths()), ";".join(ext.library_paths()), sep="\n")
]]
  OUTPUT_VARIABLE torch_facts
  ERROR_VARIABLE torch_error
  RESULT_VARIABLE torch_failed)
if(torch_failed)
  message(FATAL_ERROR "Slipstream builds against an installed PyTorch, and "
                      "${Python_EXECUTABLE} cannot import one:\n${torch_error}")
endif()
string(REGEX MATCH "([^\n]*)\n([^\n]*)\n([^\n]*)\n([^\n]*)\n$" _ "${torch_facts}")
set(TORCH_VERSION "${CMAKE_MATCH_1}")
set(torch_cxx11_abi "${CMAKE_MATCH_2}")
set(torch_includes "${CMAKE_MATCH_3}")
set(torch_library_dirs "${CMAKE_MATCH_4}")

# In a conda environment the package holds only links, and a library finds its own dependencies
# beside the file itself.
list(GET torch_library_dirs 0 TORCH_PACKAGE_LIBRARIES)
file(REAL_PATH "${TORCH_PACKAGE_LIBRARIES}/libtorch_cpu.so" torch_cpu)
cmake_path(GET torch_cpu PARENT_PATH TORCH_LIBRARIES)

add_library(torch INTERFACE)
target_include_directories(torch SYSTEM INTERFACE ${torch_includes})
# PyTorch is built with NDEBUG, and the layout of RecordFunction depends on that.
target_compile_definitions(torch INTERFACE NDEBUG _GLIBCXX_USE_CXX11_ABI=${torch_cxx11_abi})
target_link_directories(torch INTERFACE "${TORCH_LIBRARIES}")
target_link_libraries(torch INTERFACE c10 torch_cpu)
