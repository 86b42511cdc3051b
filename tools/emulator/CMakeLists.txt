# The shipped CUDA kernels, planner and launch code, compiled for the host three times over.
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${CSRC}/cuda/*/*.cu)
file(GLOB_RECURSE planner CONFIGURE_DEPENDS ${CSRC}/cuda/*.cpp ${CSRC}/core/*.cpp)
list(APPEND planner call.cpp)
set(machine fiber.cpp machine.cpp observer.cpp tensor_core.cpp)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)

add_library(emulator_settings INTERFACE)
# host/ comes first, so that its platform.cuh is the one that kernels find.
target_include_directories(emulator_settings INTERFACE host . ${CSRC})
target_compile_options(emulator_settings INTERFACE
  -Wall -Wextra -Wno-unknown-pragmas -Wno-missing-field-initializers -Wno-psabi
  -fvisibility-inlines-hidden -fno-semantic-interposition)
include(CheckCXXSourceRuns)
check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"fma\"); }" HOST_HAS_FMA)
if(HOST_HAS_FMA)
  target_compile_options(emulator_settings INTERFACE -mfma)
endif()

function(emulator_objects name sources)
  add_library(${name} OBJECT ${sources})
  target_link_libraries(${name} PUBLIC emulator_settings)
  target_compile_options(${name} PRIVATE ${ARGN})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
endfunction()

emulator_objects(planner "${planner}" -O2)
emulator_objects(kernels "${kernels}" -O1)
emulator_objects(machine "${machine};library.cpp" -O2)
add_library(emulator SHARED)
target_link_libraries(emulator PRIVATE planner kernels machine ${CMAKE_DL_LIBS})
target_link_options(emulator PRIVATE LINKER:-Bsymbolic)

add_executable(units units.cpp)
target_link_libraries(units PRIVATE emulator_settings)

# Builds sanitized_NAME and planted_NAME from the objects NAME_machine and NAME_kernels.
function(sanitized_programs name planner_objects)
  string(TOUPPER EMULATOR_${name} definition)
  target_compile_definitions(${name}_machine PUBLIC ${definition})
  foreach(program sanitized planted)
    add_executable(${program}_${name} ${program}.cpp)
    target_link_libraries(${program}_${name} PRIVATE ${name}_machine)
    target_compile_options(${program}_${name} PRIVATE ${ARGN})
    target_link_options(${program}_${name} PRIVATE ${ARGN})
  endforeach()
  target_link_libraries(sanitized_${name} PRIVATE ${name}_kernels ${planner_objects})
  foreach(target ${name}_machine ${name}_kernels sanitized_${name} planted_${name})
    set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  endforeach()
endfunction()

set(asan -Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
emulator_objects(asan_kernels "${kernels};${planner}" ${asan})
emulator_objects(asan_machine "${machine}" -O2)
sanitized_programs(asan "" ${asan})

# The scheduler stays uninstrumented: its own bookkeeping is shared by all threads.
set(tsan -Og -g1 -fsanitize=thread)
emulator_objects(tsan_kernels "${kernels}" ${tsan})
emulator_objects(tsan_machine "${machine}" -O2)
sanitized_programs(tsan planner ${tsan})
