# Every file in compiled/ is one op. The library links to neither Python nor ONNX Runtime.
file(GLOB op_sources CONFIGURE_DEPENDS compiled/*.cpp)
add_library(opserve_ops MODULE ${op_sources})
target_include_directories(opserve_ops PRIVATE include)
# These let the compiler vectorise more loops, and none changes how NaN and infinity behave.
target_compile_options(opserve_ops PRIVATE -fopenmp-simd -fno-trapping-math -funroll-loops)

file(GLOB bridge_sources CONFIGURE_DEPENDS bridge/*.cpp)
pybind11_add_module(_bridge NO_EXTRAS ${bridge_sources})
target_include_directories(_bridge PRIVATE include)

install(TARGETS opserve_ops _bridge LIBRARY DESTINATION opserve_ops)
install(DIRECTORY include DESTINATION opserve_ops)
