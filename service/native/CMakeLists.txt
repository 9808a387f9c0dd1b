pybind11_add_module(_json_tensors NO_EXTRAS json_tensors.cpp)
install(TARGETS _json_tensors LIBRARY DESTINATION opserve/codecs)
