// Exceptions on our side of the C boundary, statuses on the runtime's.
#pragma once

#include <stdexcept>
#include <string>

#include "opserve/ort_abi.h"

namespace opserve {

// Fails the run, or the model's load, with this message.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void check(OrtStatus* status) {
  if (!status) return;
  const std::string message = ort::GetErrorMessage(status);
  ort::ReleaseStatus(status);
  throw std::runtime_error(message);
}

inline bool succeeded(OrtStatus* status) {
  if (status) ort::ReleaseStatus(status);
  return !status;
}

// Everything that the runtime calls, and that can throw, runs inside this.
template <class Body>
OrtStatus* to_status(const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const Error& error) {
    return ort::CreateStatus(ort::kInvalidArgument, error.what());
  } catch (const std::exception& error) {
    return ort::CreateStatus(ort::kFail, error.what());
  } catch (...) {
    return ort::CreateStatus(ort::kFail, "the op threw something that is not a std::exception");
  }
}

// Finds the runtime's function table. Returns a status if the runtime is too old.
inline OrtStatus* connect(const ort::ApiBase* base) noexcept {
  const OrtApi* api = base->GetApi(ort::kApiVersion);
  ort::api = api ? api : base->GetApi(1);
  return api ? nullptr : ort::CreateStatus(ort::kFail, "opserve's ops need ONNX Runtime 1.24 or later");
}

}  // namespace opserve
