cmake_minimum_required(VERSION 3.24)
project(driver LANGUAGES CXX)

find_package(Slipstream REQUIRED)
find_package(Threads REQUIRED)
add_executable(driver driver.cpp)
target_compile_features(driver PRIVATE cxx_std_20)
target_link_libraries(driver PRIVATE Slipstream::slipstream Threads::Threads)
