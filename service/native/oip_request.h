// A request in the Open Inference Protocol, with Triton's binary and classification extensions.
#pragma once

#include "tensor_reader.h"

namespace opserve {

class OipRequest {
 public:
  // `json` is the start of the body, and `binary` the rest, which lies in `owner`.
  OipRequest(const Interface& interface, std::string_view json, std::string_view binary, py::handle owner,
             py::handle allocate)
      : interface_(interface), document_(json), binary_(binary), owner_(owner), allocate_(allocate) {}

  // The inputs, the outputs' names, the timeout, and the form of the reply: its id and how each output is
  // wanted.
  py::object decode() {
    const Json& request = document_.object(kExample);
    const Json* parameters = parameters_of(request, "the request");
    if (const Json* sequence = document_.given(parameters, "sequence_id");
        sequence && sequence->is_something()) {
      bad_request("unsupported", "Sequence batching is not supported; leave out sequence_id.");
    }
    Json* tensors = named_objects(document_.member(request, "inputs"), "inputs");
    GivenInputs<Json> given(interface_);
    const std::vector<Input> described = describe_inputs(tensors, given);
    const auto [outputs, wanted] = read_outputs(request, parameters);
    const uint64_t microseconds = count_of(parameters, "timeout", "the request").value_or(0);
    const py::object timeout = microseconds ? py::float_(microseconds / 1e6) : py::object(py::none());
    const py::object id = read_id(request);

    // The data comes last, because it costs the most. Binary tensors lie in the request's order.
    py::dict inputs = given.places();
    for (const Input& input : described) inputs[input.port->key] = read_input(input);
    if (!binary_.empty()) {
      bad_request("bad_request", "The body has ", binary_.size(),
                  " bytes that no input's binary_data_size accounts for.");
    }
    return py::make_tuple(inputs, outputs, timeout, py::make_tuple(id, wanted));
  }

 private:
  static constexpr std::string_view kExample =
      R"({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]})";
  static constexpr std::string_view kMlserverDefaultName = "input-1";
  static constexpr double kMaxExtent =
      0x1p40;  // of a shape without its zeros: an empty tensor brings no data to bound it

  struct Input {
    const Port* port;
    Shape sent, shape;  // as the request gives it, and as the model takes it
    std::optional<uint64_t> binary_size;
    const Json* data;
  };

  const Interface& interface_;
  Document document_;
  std::string_view binary_;
  py::handle owner_, allocate_;

  Json* named_objects(Json* list, std::string_view key) {
    bool is_valid = list && list->kind == Json::kList && !list->is_leaf;
    for (Json* each = is_valid ? list->first : nullptr; each && is_valid; each = each->next) {
      const Json* name = each->kind == Json::kObject ? document_.member(*each, "name") : nullptr;
      is_valid = name && name->kind == Json::kString;
    }
    if (is_valid) return list->first;
    bad_request(key == "inputs" ? "invalid_inputs" : "invalid_outputs", "\"", key,
                "\" must be a list of objects that each have a \"name\", as in ", kExample, ".");
  }

  std::string_view name_of(const Json& tensor) {
    return document_.unquoted(document_.member(tensor, "name")->text);
  }

  const Json* parameters_of(const Json& owner, std::string_view what, std::string_view name = "") {
    const Json* parameters = document_.given(&owner, "parameters");
    if (parameters && parameters->kind != Json::kObject) {
      bad_request("bad_request", "The parameters of ", what, name, " must be an object.");
    }
    if (parameters && document_.member(*parameters, "shared_memory_region")) {
      bad_request("unsupported", "Shared memory is not supported; carry ", what, name, " in the body.");
    }
    return parameters;
  }

  std::optional<uint64_t> count_of(const Json* parameters, std::string_view key, std::string_view what,
                                   std::string_view name = "") {
    const Json* value = document_.given(parameters, key);
    if (!value) return {};
    if (const auto count = value->whole_number()) return count;
    bad_request("bad_request", "The parameter ", key, " of ", what, name,
                " must be a whole number, 0 or more.");
  }

  std::vector<Input> describe_inputs(Json* first, GivenInputs<Json>& given) {
    const auto port_name = [&](const Json& tensor) -> std::string_view {
      const std::string_view name = name_of(tensor);
      const bool is_unnamed = name == kMlserverDefaultName && !first->next && !interface_.inputs.find(name);
      return is_unnamed && interface_.only_input ? interface_.only_input->name : name;
    };
    for (Json* tensor = first; tensor; tensor = tensor->next) given.add(port_name(*tensor), tensor);
    given.check_complete();
    std::vector<Input> inputs;
    for (Json* tensor = first; tensor; tensor = tensor->next) {
      inputs.push_back(describe_input(*interface_.inputs.find(port_name(*tensor)), *tensor));
    }
    return inputs;
  }

  Input describe_input(const Port& port, const Json& tensor) {
    if (port.kind != Port::kTensor && port.kind != Port::kSequence) {
      bad_request("unsupported_type", "The protocol cannot carry the map that input ", port.shown,
                  " is; use /models/", interface_.name, "/infer.");
    }
    port.dtype();  // refuses a type that requests cannot carry
    const Json* type = document_.given(&tensor, "datatype");
    std::string_view sent_type = type ? type->text : "none";
    if (type && type->kind == Json::kString) sent_type = document_.unquoted(sent_type);
    if (sent_type != port.datatype) port.reject_datatype(excerpt(sent_type, 40));
    Shape sent = read_shape(port, document_.member(tensor, "shape"));
    const Json* parameters = parameters_of(tensor, "input ", port.shown);
    const auto binary_size = count_of(parameters, "binary_data_size", "input ", port.shown);
    const Json* data = document_.given(&tensor, "data");
    if (!data && !binary_size && product(sent)) {
      bad_request("invalid_tensor", port.title, " needs \"data\" or binary_data_size.");
    }
    if (data && data->is_something() && binary_size.value_or(0)) {
      bad_request("invalid_tensor", port.title, " has both \"data\" and binary_data_size; send one.");
    }
    Shape shape = port.kind == Port::kSequence ? stacked_shape(port, sent) : port.fit(reshaped(port, sent));
    return {&port, std::move(sent), std::move(shape), binary_size, data};
  }

  py::object read_input(const Input& input) {
    const auto& [port, sent, shape, binary_size, data] = input;
    const Tensor tensor = binary_size ? take_binary(*port, sent, *binary_size) : read_data(*port, sent, data);
    py::object array = tensor.array(shape);
    if (port->kind == Port::kTensor) return array;
    py::list members;
    for (intptr_t index = 0; index < shape[0]; ++index) {
      members.append(array[py::make_tuple(index, py::ellipsis())]);
      offer_gil(index);
    }
    return members;
  }

  // A sequence's members are the tensor's slices along the first axis.
  static Shape stacked_shape(const Port& port, const Shape& sent) {
    Shape shape = port.fit({sent.begin() + !sent.empty(), sent.end()});
    shape.insert(shape.begin(), sent.empty() ? 1 : sent[0]);
    port.check_member_count(shape[0]);
    return shape;
  }

  static Shape reshaped(const Port& port, Shape shape) {
    if (port.reshape.is_none()) return shape;
    py::list sizes;
    for (const intptr_t size : shape) sizes.append(size);
    const py::object result = port.reshape(py::tuple(sizes));
    if (result.is_none()) return shape;
    Shape changed;
    for (const py::handle size : result) changed.push_back(integer_of(size));
    if (product(changed) == product(shape)) return changed;
    bad_request("invalid_shape", port.title, " of shape ", shape, " cannot be reshaped to ", changed,
                ", as the model's configuration asks.");
  }

  Shape read_shape(const Port& port, Json* list) {
    const auto reject = [&] {
      bad_request("invalid_shape", "The \"shape\" of input ", port.shown,
                  " must be a list of whole numbers, 0 or more.");
    };
    if (!list || list->kind != Json::kList || list->is_leaf) reject();  // a flat shape is no leaf
    Shape shape;
    shape.reserve(4);
    double extent = 1;
    for (const Json* item = list->first; item; item = item->next) {
      const auto size = item->whole_number();
      if (!size) reject();
      shape.push_back(std::min<uint64_t>(*size, INTPTR_MAX));
      port.check_rank(shape.size());
      extent *= std::max<uint64_t>(*size, 1);
    }
    check_empty_shape(port.title, shape);
    if (extent <= kMaxExtent) return shape;
    if (std::ranges::count(shape, 0)) {
      too_large(port.title, " is empty, but its other sizes multiply to more than 2^40; give smaller ones.");
    }
    bad_request("invalid_shape", "The shape of input ", port.shown,
                " is too large for any request; give the shape of its data.");
  }

  Tensor read_data(const Port& port, const Shape& sent, const Json* data) const {
    static const Json kNothing{.kind = Json::kList, .key = {}, .text = "[]"};
    Tensor tensor = JsonTensorReader(port, allocate_).read(data ? *data : kNothing);
    const intptr_t size = product(sent), arrived = product(tensor.shape);
    if (arrived == size && (tensor.shape.size() <= 1 || !size || tensor.shape == sent)) return tensor;
    bad_request(
        "invalid_tensor", port.title, " of shape ", sent, " takes ", size, " values, but ",
        arrived == size ? "they are nested as " + words_of(tensor.shape) : words_of(arrived) + " arrived",
        ".");
  }

  Tensor take_binary(const Port& port, const Shape& sent, uint64_t size) {
    if (size > binary_.size()) {
      bad_request("invalid_tensor", port.title, " announces ", size, " bytes, but ", binary_.size(),
                  " are left after the JSON; check the Inference-Header-Content-Length header.");
    }
    const std::string_view data = binary_.substr(0, size);
    binary_.remove_prefix(size);
    return read_binary(port, sent, data, owner_);
  }

  // The names, and for each whether it is wanted as binary and how many classes; None if all are wanted as
  // JSON.
  std::pair<py::tuple, py::object> read_outputs(const Json& request, const Json* parameters) {
    const auto is_true = [](const Json* value) { return value && value->kind == Json::kTrue; };
    const bool all_binary = is_true(document_.given(parameters, "binary_data_output"));
    Json* list = document_.member(request, "outputs");
    const Json* first = list && list->is_something() ? named_objects(list, "outputs") : nullptr;
    if (!first && !all_binary) return {interface_.listed_outputs, py::none()};
    py::dict wanted;
    if (!first) {
      for (const py::handle name : interface_.listed_outputs) wanted[name] = py::make_tuple(true, 0);
    }
    // Of an output that is named twice, only the last mention counts.
    std::vector<std::pair<const Port*, const Json*>> mentions;
    for (const Json* tensor = first; tensor; tensor = tensor->next) {
      const Port* port = &interface_.output(name_of(*tensor));
      const auto earlier = std::ranges::find(mentions, port, &decltype(mentions)::value_type::first);
      if (earlier == mentions.end()) {
        mentions.emplace_back(port, tensor);
      } else {
        earlier->second = tensor;
      }
    }
    for (const auto& [port, tensor] : mentions) {
      const Json* own = parameters_of(*tensor, "output ", port->shown);
      const Json* binary = document_.given(own, "binary_data");
      const uint64_t classes = count_of(own, "classification", "output ", port->shown).value_or(0);
      wanted[port->key] = py::make_tuple(binary ? is_true(binary) : all_binary, classes);
    }
    return {py::tuple(wanted), wanted};
  }

  py::object read_id(const Json& request) {
    const Json* id = document_.given(&request, "id");
    if (!id || id->text == "\"\"") return py::none();
    if (id->kind == Json::kString) return bytes_of(document_.unquoted(id->text));
    if (id->kind == Json::kTrue || id->kind == Json::kFalse) {
      return bytes_of(id->kind == Json::kTrue ? "True" : "False");
    }
    if (!id->whole_number() && !id->whole_number<int64_t>()) {
      bad_request("bad_request", "\"id\" must be a string.");
    }
    return bytes_of(id->text);
  }
};

// For a body that is one tensor and no JSON: the shape follows from its length.
inline py::object decode_bare_tensor(const Interface& interface, std::string_view body, py::handle owner) {
  const Port* port = interface.only_input;
  std::optional<Shape> known = port ? port->declared : std::nullopt;
  if (port && py::hasattr(port->reshape, "own")) {  // a Triton configuration may fix more of the sizes
    Shape configured;
    for (const py::handle size : port->reshape.attr("own")) configured.push_back(integer_of(size));
    if (!known || known->size() != configured.size()) known = configured;
    for (size_t axis = 0; axis < configured.size(); ++axis) {
      if ((*known)[axis] < 0) (*known)[axis] = configured[axis];
    }
  }
  if (!known) {
    bad_request("bad_request",
                "A body without JSON needs a model with one input of known rank; send the JSON too.");
  }
  const bool is_text = port->dtype().kind() == 'O';  // one string, without its length
  const intptr_t count = is_text ? 1 : body.size() / port->dtype().itemsize();
  Shape sizes = *known;
  if (std::ranges::count(sizes, -1) > 1 && sizes[0] == -1) sizes[0] = 1;
  Shape shape = sizes;
  if (const auto free = std::ranges::find(shape, -1); free != shape.end()) {
    *free = 1;
    const intptr_t others = product(shape);
    *free = others > 0 ? count / others : -1;
  }
  if (product(shape) != count || std::ranges::any_of(shape, [](intptr_t size) { return size < 0; })) {
    bad_request("invalid_shape", "The shape of input ", port->shown, ", ", sizes, " of ", port->datatype,
                ", does not follow from ", body.size(), " bytes; send the JSON too.");
  }
  const uint32_t length = body.size();
  std::string framed;
  if (is_text) framed.append(reinterpret_cast<const char*>(&length), sizeof length).append(body);
  py::dict inputs, wanted;
  inputs[port->key] = read_binary(*port, shape, is_text ? framed : body, owner).array(shape);
  for (const py::handle name : interface.listed_outputs) wanted[name] = py::make_tuple(true, 0);
  return py::make_tuple(inputs, interface.listed_outputs, py::none(), py::make_tuple(py::none(), wanted));
}

inline py::object decode_oip(const Interface& interface, py::handle body, py::handle json_length,
                             py::handle allocate) {
  const Buffer buffer(body);
  const std::string_view text = buffer.text();
  const size_t length = json_length.is_none() ? text.size() : integer_of(json_length);
  if (!json_length.is_none() && !length) return decode_bare_tensor(interface, text, body);
  if (length > text.size()) {
    bad_request("bad_request", "Inference-Header-Content-Length is ", length, ", but the body has ",
                text.size(), " bytes.");
  }
  return OipRequest(interface, text.substr(0, length), text.substr(length), body, allocate).decode();
}

}  // namespace opserve
