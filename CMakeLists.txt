# The developer build, with no torch and no nvcc: the CUDA emulator, the sanitized programs and
# compile_commands.json. The package itself is built by setup.py.
cmake_minimum_required(VERSION 3.21)
project(dwconv3d LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CSRC ${PROJECT_SOURCE_DIR}/csrc)

add_subdirectory(tools/emulator)
add_subdirectory(tests/cpu)
