# cmake -B build -DCMAKE_PREFIX_PATH="$(python -c 'import slipstream; print(slipstream.cmake_prefix_path)')"
cmake_minimum_required(VERSION 3.24)
project(embed LANGUAGES CXX)

find_package(Slipstream REQUIRED)
add_executable(act act.cpp)
target_compile_features(act PRIVATE cxx_std_20)
target_link_libraries(act PRIVATE Slipstream::slipstream)
