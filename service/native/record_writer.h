// Outputs as a list of objects, one for each row.
#pragma once

#include "tensor_writer.h"

namespace opserve {

inline intptr_t row_count(py::handle value) {
  const bool has_rows = PyList_Check(value.ptr()) || (is_array(value) && array_of(value).ndim());
  return has_rows ? intptr_t(py::len(value)) : -1;
}

// One output, as the member of each record.
class OutputColumn {
 public:
  OutputColumn(const Port& port, py::object value, intptr_t records, bool unwraps)
      : key_(port.json_name + ':'), value_(std::move(value)) {
    const intptr_t rows = row_count(value_);
    if (unwraps && (rows < 0 || port.is_shared)) {
      Reply once;
      write_value(once, value_);
      if (once.size() * records > (256 << 20)) too_large("Output ", port.shown, " is too large to repeat in", kLeaveOut);
      whole_ = text_of(py::bytes().attr("join")(once.pieces()));
    } else if (rows != records) {
      bad_request("invalid_outputs", "Output ", port.shown, " has ", rows, " rows, and so not one for", kLeaveOut);
    } else if (is_array(value_)) {
      const bool is_column = port.declared && port.declared->size() == 2 && port.declared->back() == 1;
      if (unwraps && is_column && array_of(value_).size() == rows) value_ = value_.attr("ravel")();
      tensor_.emplace(value_);
    }
  }

  void write(Reply& reply, intptr_t row) const {
    reply << key_ << whole_;
    if (tensor_) return tensor_->write_row(reply, row);
    if (whole_.empty()) write_value(reply, items_of(value_)[row]);
  }

 private:
  static constexpr const char* kLeaveOut = " each record; name the others in \"outputs\", or send \"inputs\".";
  std::string key_, whole_;
  py::object value_;
  std::optional<JsonTensor> tensor_;
};

// If it `unwraps`, a column [N, 1] gives single values, and an output without rows is repeated.
inline void write_records(Reply& reply, const Interface& interface, py::handle outputs, std::span<PyObject*> names,
                          intptr_t count, bool unwraps) {
  std::vector<OutputColumn> columns;
  for (const py::handle name : count ? names : names.first(0)) {
    columns.emplace_back(interface.output(text_of(name)), outputs[name], count, unwraps);
  }
  reply << '[';
  for (intptr_t row = 0; row < count; offer_gil(row++)) {
    reply << (row ? ",{" : "{");
    for (const OutputColumn& column : columns) {
      if (&column != columns.data()) reply << ',';
      column.write(reply, row);
    }
    reply << '}';
  }
  reply << ']';
}

}  // namespace opserve
