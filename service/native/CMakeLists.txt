pybind11_add_module(_compiled NO_EXTRAS module.cpp)
install(TARGETS _compiled LIBRARY DESTINATION opserve/codecs)
