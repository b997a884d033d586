# The files in simd/ are built once per instruction set, with SLIPSTREAM_ISA as their namespace
# and SLIPSTREAM_LANES floats to a vector. The others are built once, for the baseline.

file(GLOB common_sources CONFIGURE_DEPENDS *.cpp x86/*.cpp)
file(GLOB simd_sources CONFIGURE_DEPENDS simd/*.cpp)
add_library(slipstream_kernels STATIC ${common_sources})
target_link_libraries(slipstream_kernels PUBLIC torch)

# Where PyTorch's libraries really are, beside those they need. In conda-forge's build,
# torch/lib holds only links.
find_library(torch_cpu_library torch_cpu PATHS ${torch_library_dirs}
             NO_DEFAULT_PATH NO_CACHE REQUIRED)
file(REAL_PATH "${torch_cpu_library}" torch_cpu_library)
cmake_path(GET torch_cpu_library PARENT_PATH torch_runtime_dir)
set(torch_runtime_dir "${torch_runtime_dir}" PARENT_SCOPE)

# at::parallel_for is a template, so its caller needs OpenMP. A second runtime in the process would
# ignore torch.set_num_threads, so link the one that comes with PyTorch wherever there is one.
find_package(OpenMP QUIET COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  set(runtime_names omp iomp5)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    list(PREPEND runtime_names libgomp.so.1)
  endif()
  find_library(torch_openmp NAMES ${runtime_names} PATHS "${torch_runtime_dir}"
               NO_DEFAULT_PATH NO_CACHE)
  if(NOT torch_openmp)
    set(torch_openmp ${OpenMP_CXX_LIBRARIES})
  endif()
  set_source_files_properties(parallel.cpp PROPERTIES COMPILE_FLAGS "${OpenMP_CXX_FLAGS}")
  target_link_libraries(slipstream_kernels PRIVATE ${torch_openmp})
endif()

set_source_files_properties(simd/twister.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
                            COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)

function(add_instruction_set name lanes)
  add_library(slipstream_${name} OBJECT ${simd_sources})
  target_compile_definitions(slipstream_${name} PRIVATE
    SLIPSTREAM_ISA=${name} SLIPSTREAM_LANES=${lanes})
  # Eager rounds after every operator, so a multiply and an add fuse only where a kernel says so.
  target_compile_options(slipstream_${name} PRIVATE -ffp-contract=off -fno-math-errno ${ARGN})
  target_precompile_headers(slipstream_${name} PRIVATE simd/vec.h)
  target_sources(slipstream_kernels PRIVATE $<TARGET_OBJECTS:slipstream_${name}>)
endfunction()

if(simd_sources)
  add_instruction_set(baseline 4)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_instruction_set(avx2 8 -mavx2 -mfma -mf16c)
    add_instruction_set(avx512 16 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c)
  endif()
endif()
