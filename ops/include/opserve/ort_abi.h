// The part of ONNX Runtime's C interface that opserve uses. The runtime's wheel has no headers, and its
// function table only ever grows at the end, so a slot number names a function for good.
// tests/ops/abi_check.cpp compares all of this with the runtime's own header.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtApi;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtRunOptions;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtTypeInfo;
struct OrtValue;

namespace opserve::ort {

constexpr uint32_t kApiVersion = 24;  // ONNX Runtime 1.24
constexpr uint32_t kProfilingApiVersion = 25;
constexpr uint32_t kCustomOpVersion = 16;  // the runtime reads no field that came later

enum ErrorCode : int { kFail = 1, kInvalidArgument = 2 };
enum Presence : int { kRequired = 0, kOptional = 1 };
enum MemoryType : int { kDefaultMemory = 0 };

struct ApiBase {
  const OrtApi* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void* kernel);
  Presence (*GetInputCharacteristic)(const CustomOp*, size_t);
  Presence (*GetOutputCharacteristic)(const CustomOp*, size_t);
  MemoryType (*GetInputMemoryType)(const CustomOp*, size_t);
  void* GetVariadicInputMinArity;
  void* GetVariadicInputHomogeneity;
  void* GetVariadicOutputMinArity;
  void* GetVariadicOutputHomogeneity;
  OrtStatus* (*CreateKernelV2)(const CustomOp*, const OrtApi*, const OrtKernelInfo*, void** kernel);
  OrtStatus* (*KernelComputeV2)(void* kernel, OrtKernelContext*);
};

// Hidden, so that each library of ops in a process has its own.
[[gnu::visibility("hidden")]] inline const OrtApi* api = nullptr;

template <class Signature>
struct Function;

template <class Result, class... Arguments>
struct Function<Result(Arguments...)> {
  size_t slot;

  Result operator()(Arguments... arguments) const {
    return reinterpret_cast<Result (*const*)(Arguments...)>(api)[slot](arguments...);
  }
};

template <class... Arguments>
using Fallible = Function<OrtStatus*(Arguments...)>;

constexpr Fallible<ErrorCode, const char*> CreateStatus{0};
constexpr Function<const char*(const OrtStatus*)> GetErrorMessage{2};
constexpr Fallible<const char*, OrtCustomOpDomain**> CreateCustomOpDomain{26};
constexpr Fallible<OrtCustomOpDomain*, const CustomOp*> CustomOpDomain_Add{27};
constexpr Fallible<OrtSessionOptions*, OrtCustomOpDomain*> AddCustomOpDomain{28};
constexpr Fallible<OrtValue*, void**> GetTensorMutableData{51};
constexpr Fallible<const OrtTypeInfo*, const OrtTensorTypeAndShapeInfo**> CastTypeInfoToTensorInfo{55};
constexpr Fallible<const OrtTensorTypeAndShapeInfo*, int*> GetTensorElementType{60};
constexpr Fallible<const OrtKernelInfo*, const char*, float*> KernelInfoGetAttribute_float{85};
constexpr Fallible<const OrtKernelInfo*, const char*, int64_t*> KernelInfoGetAttribute_int64{86};
constexpr Fallible<const OrtKernelInfo*, const char*, char*, size_t*> KernelInfoGetAttribute_string{87};
constexpr Fallible<const OrtKernelContext*, size_t*> KernelContext_GetInputCount{88};
constexpr Fallible<const OrtKernelContext*, size_t*> KernelContext_GetOutputCount{89};
constexpr Fallible<const OrtKernelContext*, size_t, const OrtValue**> KernelContext_GetInput{90};
constexpr Fallible<OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**> KernelContext_GetOutput{91};
constexpr Function<void(OrtStatus*)> ReleaseStatus{93};
constexpr Function<void(OrtTypeInfo*)> ReleaseTypeInfo{98};
constexpr Function<void(OrtCustomOpDomain*)> ReleaseCustomOpDomain{101};
constexpr Fallible<const OrtValue*, size_t, size_t*> GetStringTensorElementLength{127};
constexpr Fallible<const OrtValue*, size_t, size_t, void*> GetStringTensorElement{128};
constexpr Fallible<const OrtKernelInfo*, const char*, float*, size_t*> KernelInfoGetAttributeArray_float{162};
constexpr Fallible<const OrtKernelInfo*, const char*, int64_t*, size_t*> KernelInfoGetAttributeArray_int64{163};
constexpr Fallible<const OrtKernelInfo*, size_t, OrtTypeInfo**> KernelInfo_GetInputTypeInfo{234};
constexpr Fallible<const OrtKernelInfo*, char*, size_t*> KernelInfo_GetNodeName{244};
constexpr Fallible<OrtValue*, size_t, size_t, char**> GetResizedStringTensorElementBuffer{252};
constexpr Fallible<const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*>
    KernelContext_ParallelFor{274};
constexpr Fallible<const OrtValue*, const void**> GetTensorData{378};
constexpr Fallible<const OrtValue*, int*, const int64_t**, size_t*>
    GetTensorElementTypeAndShapeDataReference{414};
constexpr Fallible<OrtRunOptions*, const char*> RunOptionsEnableProfiling{415};

}  // namespace opserve::ort
