// Collects the headers that llhttp has parsed, and writes those of an inference reply.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstring>

#include "python.h"

namespace opserve {

inline py::object begin_head(py::handle head) {
  if (PyList_SetSlice(head.ptr(), 0, PY_SSIZE_T_MAX, nullptr) ||
      PyList_Append(head.ptr(), bytes_of("").ptr())) {
    throw py::error_already_set();
  }
  return py::none();
}

inline py::object add_url(py::handle head, py::handle piece) {
  const auto items = items_of(head);
  if (items.empty()) throw py::value_error("no head has begun");
  PyList_SetItem(head.ptr(), 0, owned(PyNumber_Add(items[0], piece.ptr())).release().ptr());
  return py::none();
}

inline py::object add_field(py::handle head, py::handle name, py::handle value) {
  if (PyList_Append(head.ptr(), name.ptr()) || PyList_Append(head.ptr(), value.ptr())) {
    throw py::error_already_set();
  }
  return py::none();
}

// Asks an httptools parser about the request line and the Connection header.
inline bool is_lasting_post(py::handle parser) {
  static const py::handle method = PyUnicode_InternFromString("get_method"),
                          version = PyUnicode_InternFromString("get_http_version"),
                          keep_alive = PyUnicode_InternFromString("should_keep_alive");
  const auto ask = [&](py::handle name) {
    return owned(PyObject_CallMethodNoArgs(parser.ptr(), name.ptr()));
  };
  return text_of(ask(method)) == "POST" && text_of(ask(version)) == "1.1" &&
         ask(keep_alive).is(py::bool_(true));
}

inline py::object read_usual_head(py::handle head, py::handle parser, py::handle limit) {
  const auto items = items_of(head);
  if (items.empty() || !is_lasting_post(parser)) return py::none();
  const std::string_view url = text_of(items[0]);
  const size_t mark = std::min(url.find('?'), url.size());
  const std::string_view path = url.substr(0, mark), query = url.substr(std::min(mark + 1, url.size()));
  const auto needs_decoding = [](unsigned char c) { return c > '~' || c == '#'; };
  if (std::ranges::any_of(url, needs_decoding) || path.find('%') != path.npos) return py::none();
  intptr_t room = integer_of(limit) - url.size();
  py::dict headers;
  for (size_t index = 1; index + 1 < items.size(); index += 2) {
    const std::string_view name = text_of(items[index]), value = text_of(items[index + 1]);
    const py::object lowered = owned(PyBytes_FromStringAndSize(nullptr, name.size()));
    std::ranges::transform(name, PyBytes_AS_STRING(lowered.ptr()),
                           [](char c) { return c >= 'A' && c <= 'Z' ? c + ' ' : c; });
    const std::string_view key = text_of(lowered);
    room -= name.size() + value.size();
    if (room < 0 || key == "expect" || key == "transfer-encoding" || key == "upgrade") return py::none();
    const size_t length = value.find_last_not_of(" \t") + 1;
    headers[lowered] =
        length == value.size() ? borrowed(items[index + 1]) : bytes_of(value.substr(0, length));
  }
  return py::make_tuple(py::str(path), py::str(query), headers);
}

inline py::object is_safe_id(py::handle id) {
  const std::string_view text = text_of(id);
  const auto is_safe = [](char c) {
    return unsigned((c | ' ') - 'a') < 26 || unsigned(c - '0') < 10 ||
           std::string_view("_.:=@/+-").find(c) != std::string_view::npos;
  };
  return py::bool_(!text.empty() && text.size() <= 128 && std::ranges::all_of(text, is_safe));
}

inline py::object reply_head(py::handle opening, py::handle pieces, py::handle request_id,
                             py::handle stages) {
  constexpr const char* kStages[] = {"decode;dur=", ", queue;dur=", ", run;dur=", ", encode;dur="};
  std::string head;
  head.reserve(256);
  const auto add_number = [&](uint64_t number) {
    char digits[20];
    head.append(digits, std::to_chars(digits, digits + sizeof digits, number).ptr);
  };
  size_t length = 0;
  for (const py::handle piece : items_of(pieces)) length += py::len(piece);
  head.append(text_of(opening)).append("content-length: ");
  add_number(length);
  head.append("\r\nx-request-id: ").append(text_of(request_id)).append("\r\nserver-timing: ");
  const auto seconds = items_of(stages);
  for (size_t stage = 0; stage < std::min(seconds.size(), std::size(kStages)); ++stage) {
    const auto microseconds =
        uint64_t(std::clamp(py::handle(seconds[stage]).cast<double>(), 0.0, 1e9) * 1e6 + 0.5);
    head.append(kStages[stage]);
    add_number(microseconds / 1000);
    add_number(1000 + microseconds % 1000);  // for its three digits; the point replaces the 1
    head[head.size() - 4] = '.';
  }
  return bytes_of(head.append("\r\n\r\n"));
}

}  // namespace opserve
