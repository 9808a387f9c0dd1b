// Compiles only if opserve/ort_abi.h agrees with ONNX Runtime's own header. .ci/check-native supplies that
// header, and FUNCTIONS: a CHECK_FUNCTION for every slot that ours declares.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "opserve/ort_abi.h"
#include "opserve/tensor.h"

namespace ort = opserve::ort;

// A type as the calling convention sees it: an enum is an int, and our struct is theirs.
template <class T> struct Plain { using type = std::conditional_t<std::is_enum_v<T>, int, T>; };
template <class T> using plain = typename Plain<T>::type;
template <> struct Plain<ort::CustomOp> { using type = OrtCustomOp; };
template <class T> struct Plain<T*> { using type = plain<T>*; };
template <class T> struct Plain<const T> { using type = const plain<T>; };
template <class R, class... A> struct Plain<R(A...)> { using type = plain<R>(plain<A>...); };
template <class R, class... A> struct Plain<R(A...) noexcept> : Plain<R(A...)> {};
template <class Signature> struct Plain<ort::Function<Signature>> : Plain<Signature*> {};

template <class A, class B>
constexpr bool same = std::is_same_v<plain<std::remove_const_t<A>>, plain<B>>;

#define CHECK_FUNCTION(name)                                               \
  static_assert(offsetof(OrtApi, name) == ort::name.slot * sizeof(void*)); \
  static_assert(same<decltype(ort::name), decltype(OrtApi::name)>);

#define CHECK_FIELD(ours, theirs, name)                          \
  static_assert(offsetof(ours, name) == offsetof(theirs, name)); \
  static_assert(same<decltype(ours::name), decltype(theirs::name)>);
#define CHECK_CALLBACK(name) CHECK_FIELD(ort::CustomOp, OrtCustomOp, name)
#define CHECK_VALUE(ours, theirs) static_assert(int{ours} == int{theirs});
#define CHECK_TYPE(ours, theirs) CHECK_VALUE(opserve::ours, ONNX_TENSOR_ELEMENT_DATA_TYPE_##theirs)

FUNCTIONS

CHECK_FIELD(ort::ApiBase, OrtApiBase, GetApi)
CHECK_FIELD(ort::ApiBase, OrtApiBase, GetVersionString)

CHECK_CALLBACK(version)
CHECK_CALLBACK(GetName)
CHECK_CALLBACK(GetExecutionProviderType)
CHECK_CALLBACK(GetInputType)
CHECK_CALLBACK(GetInputTypeCount)
CHECK_CALLBACK(GetOutputType)
CHECK_CALLBACK(GetOutputTypeCount)
CHECK_CALLBACK(KernelDestroy)
CHECK_CALLBACK(GetInputCharacteristic)
CHECK_CALLBACK(GetOutputCharacteristic)
CHECK_CALLBACK(GetInputMemoryType)
CHECK_CALLBACK(CreateKernelV2)
CHECK_CALLBACK(KernelComputeV2)
static_assert(sizeof(ort::CustomOp) == offsetof(OrtCustomOp, InferOutputShapeFn));  // the first of version 17

CHECK_VALUE(ort::kFail, ORT_FAIL)
CHECK_VALUE(ort::kInvalidArgument, ORT_INVALID_ARGUMENT)
CHECK_VALUE(ort::kRequired, INPUT_OUTPUT_REQUIRED)
CHECK_VALUE(ort::kOptional, INPUT_OUTPUT_OPTIONAL)
CHECK_VALUE(ort::kDefaultMemory, OrtMemTypeDefault)

CHECK_TYPE(ANY, UNDEFINED)
CHECK_TYPE(BOOL, BOOL)
CHECK_TYPE(UINT8, UINT8)
CHECK_TYPE(UINT16, UINT16)
CHECK_TYPE(UINT32, UINT32)
CHECK_TYPE(UINT64, UINT64)
CHECK_TYPE(INT8, INT8)
CHECK_TYPE(INT16, INT16)
CHECK_TYPE(INT32, INT32)
CHECK_TYPE(INT64, INT64)
CHECK_TYPE(FP16, FLOAT16)
CHECK_TYPE(BF16, BFLOAT16)
CHECK_TYPE(FP32, FLOAT)
CHECK_TYPE(FP64, DOUBLE)
CHECK_TYPE(BYTES, STRING)
