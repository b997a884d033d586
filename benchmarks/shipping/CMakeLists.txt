cmake_minimum_required(VERSION 3.24)
project(shipping LANGUAGES CXX)

find_package(Slipstream REQUIRED)
add_executable(time_calls time_calls.cpp)
target_compile_features(time_calls PRIVATE cxx_std_20)
target_include_directories(time_calls PRIVATE "${TORCH}/include")
target_link_directories(time_calls PRIVATE "${TORCH}/lib")
target_link_libraries(time_calls PRIVATE Slipstream::slipstream torch_cpu c10)
