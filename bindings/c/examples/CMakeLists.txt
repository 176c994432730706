# cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(ringway_examples C CXX)

find_package(ringway 0.1 REQUIRED)
find_package(Threads REQUIRED)

add_executable(echo_server echo_server.c)
target_link_libraries(echo_server PRIVATE ringway::static)

add_executable(read_pages read_pages.cpp)
target_compile_features(read_pages PRIVATE cxx_std_17)
target_link_libraries(read_pages PRIVATE ringway::ringway Threads::Threads)
