cmake_minimum_required(VERSION 3.18)
project(ringfeed LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Each NAME_module.cpp binds the header-only kernels beside it, and becomes PACKAGE._NAME.
# Headers are included by their path from `native`, as in "common/utf8.h".
function(add_kernels folder package)
  file(GLOB_RECURSE bindings CONFIGURE_DEPENDS ${folder}/native/*_module.cpp)
  foreach(binding ${bindings})
    get_filename_component(stem ${binding} NAME_WE)
    string(REGEX REPLACE "(.*)_module" "_\\1" module ${stem})
    nanobind_add_module(${module} NOMINSIZE ${binding})
    target_include_directories(${module} PRIVATE ${folder}/native)
    target_compile_options(${module} PRIVATE -Wall -Wextra)
    install(TARGETS ${module} LIBRARY DESTINATION ${package} COMPONENT ${module})
  endforeach()
endfunction()

add_kernels(loader ringfeed)
add_kernels(readers ringfeed_readers)
