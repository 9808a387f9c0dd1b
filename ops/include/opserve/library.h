// The C functions that a library of ops exports. They are inline, so that one .cpp file makes a whole
// library and so do several. RegisterCustomOps is for ONNX Runtime; the others are for opserve_ops/compiled.py,
// and carry a version because a user's library may be older than the server that loads it.
#pragma once

#include <bit>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "opserve/custom_op.h"
#include "opserve/json.h"
#include "opserve/simd.h"

#define OPSERVE_EXPORT extern "C" [[gnu::used, gnu::visibility("default")]] inline

namespace opserve {

struct LibraryOp {
  const CustomOp* custom_op;
  Shapes (*infer)(const Attributes&, const Shapes&);
  std::string (*portable)(const Attributes&);
};

[[gnu::visibility("hidden")]] inline std::vector<LibraryOp>& library_ops() {
  static std::vector<LibraryOp> ops;
  return ops;
}

namespace detail {

// Reads arguments from a run of integers. A float is its bits, and a sequence is its length, then its items.
struct Reader {
  const int64_t* next;

  void read(int64_t& value) { value = *next++; }
  void read(char& value) { value = static_cast<char>(*next++); }
  void read(float& value) { value = std::bit_cast<float>(static_cast<uint32_t>(*next++)); }

  template <class Sequence>
  void read(Sequence& items) {
    items.resize(static_cast<size_t>(*next++));
    for (auto& item : items) read(item);
  }

  Attributes attributes(const LibraryOp& op) {
    Attributes result;
    for (const Attribute& declared : op.custom_op->declaration.attributes) {
      std::visit([&](auto& value) { read(value); }, result.values[declared.name] = declared.value);
    }
    return result;
  }
};

// {"result": ...} or {"error": "..."}, valid until this thread's next question.
template <class Body>
[[gnu::visibility("hidden")]] const char* answer(const Body& body) noexcept {
  thread_local std::string text;
  try {
    text = object({{"result", json(body())}});
  } catch (const std::exception& error) {
    text = object({{"error", json(error.what())}});
  } catch (...) {
    return R"({"error": "the op threw something that is not a std::exception"})";
  }
  return text.c_str();
}

inline void add_ops(const std::string& name, OrtCustomOpDomain* domain) {
  for (const LibraryOp& op : library_ops()) {
    if (op.custom_op->declaration.domain == name) op.custom_op->add_to(domain);
  }
}

using Domains = std::map<std::string, std::shared_ptr<OrtCustomOpDomain>>;

inline Domains make_domains() {
  Domains domains;
  for (const LibraryOp& op : library_ops()) {
    const std::string& name = op.custom_op->declaration.domain;
    if (domains.contains(name)) continue;
    OrtCustomOpDomain* domain;
    check(ort::CreateCustomOpDomain(name.c_str(), &domain));
    domains[name].reset(domain, ort::ReleaseCustomOpDomain);
    add_ops(name, domain);
  }
  return domains;
}

[[gnu::visibility("hidden")]] inline const Domains& library_domains() {
  static const Domains domains = make_domains();
  return domains;
}

}  // namespace detail

OPSERVE_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const ort::ApiBase* base) noexcept {
  if (OrtStatus* too_old = connect(base)) return too_old;
  return to_status([&] {
    for (const auto& [name, domain] : detail::library_domains()) {
      check(ort::AddCustomOpDomain(options, domain.get()));
    }
  });
}

// A session takes each domain once, so a domain that also has Python ops is put together by the caller.
OPSERVE_EXPORT OrtStatus* OpserveAddOpsV1(const ort::ApiBase* base, const char* name,
                                          OrtCustomOpDomain* domain) noexcept {
  if (OrtStatus* too_old = connect(base)) return too_old;
  return to_status([&] { detail::add_ops(name, domain); });
}

OPSERVE_EXPORT const char* OpserveDeclarationsV1() noexcept {
  return detail::answer([] {
    std::vector<Declaration> declarations;
    for (const LibraryOp& op : library_ops()) declarations.push_back(op.custom_op->declaration);
    return declarations;
  });
}

// `arguments` holds every attribute in declared order, then the inputs' shapes.
OPSERVE_EXPORT const char* OpserveSetupV1(size_t index, const int64_t* arguments) noexcept {
  return detail::answer([&] {
    const LibraryOp& op = library_ops().at(index);
    detail::Reader reader{arguments};
    const Attributes attributes = reader.attributes(op);
    Shapes inputs;
    reader.read(inputs);
    return op.infer(attributes, inputs);
  });
}

OPSERVE_EXPORT const char* OpservePortableV1(size_t index, const int64_t* arguments) noexcept {
  return detail::answer([&] {
    const LibraryOp& op = library_ops().at(index);
    return op.portable(detail::Reader{arguments}.attributes(op));
  });
}

OPSERVE_EXPORT const char* OpserveSimdV1() noexcept { return kSimdNames[static_cast<int>(chosen_simd())]; }

}  // namespace opserve
