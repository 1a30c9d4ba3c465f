// The Paddle op that stands for one call of the package in a static graph. It knows no option and checks
// nothing: it hands its tensors and a description to fd_attention/static/op.py.
// Nothing here needs CUDA, so the same lines serve Paddle's CPU and GPU builds.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/function.h>

#include "paddle/common/enforce.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"

namespace {

namespace ffi = tvm::ffi;
using paddle::DataType;
using Shape = std::vector<int64_t>;
using Sizes = std::vector<int>;  // a Shape could not be an attribute of shapes()
using Written = paddle::optional<paddle::Tensor>;

// Paddle's executor passes on only this class of exception. Any other, PD_THROW's too, aborts the process.
[[noreturn]] void fail(const std::string& message, bool bad_input = true) {
  const auto code = bad_input ? common::ErrorCode::INVALID_ARGUMENT : common::ErrorCode::PRECONDITION_NOT_MET;
  throw common::enforce::EnforceNotMet(common::ErrorSummary(code, message), __FILE__, __LINE__);
}

constexpr std::pair<DataType, const char*> kDtypes[] = {{DataType::FLOAT32, "float32"},
                                                        {DataType::FLOAT16, "float16"},
                                                        {DataType::BFLOAT16, "bfloat16"},
                                                        {DataType::FLOAT64, "float64"},
                                                        {DataType::INT32, "int32"},
                                                        {DataType::INT64, "int64"},
                                                        {DataType::INT8, "int8"},
                                                        {DataType::UINT8, "uint8"},
                                                        {DataType::FLOAT8_E4M3FN, "float8_e4m3fn"},
                                                        {DataType::BOOL, "bool"}};

DataType dtype_named(const std::string& name) {
  for (const auto& [dtype, known] : kDtypes)
    if (name == known) return dtype;
  fail("fd_attention: no result has dtype " + name);
}

DLDataType dlpack_dtype(DataType wanted) {
  for (const auto& [dtype, name] : kDtypes)
    if (dtype == wanted) return ffi::StringToDLDataType(name);
  fail("fd_attention: no argument may have dtype " + phi::DataTypeToString(wanted));
}

// Keeps a Paddle tensor's memory for as long as Python holds a view of it.
struct Owner {
  paddle::Tensor tensor;

  void AllocData(DLTensor* view) {
    view->data = tensor.numel() ? tensor.data() : nullptr;
    std::copy_n(tensor.strides().Get(), view->ndim, view->strides);
  }
  void FreeData(DLTensor*) {}
};

ffi::Tensor view_of(const paddle::Tensor& tensor) {
  const DLDevice device = tensor.is_gpu()   ? DLDevice{kDLCUDA, tensor.place().GetDeviceId()}
                          : tensor.is_cpu() ? DLDevice{kDLCPU, 0}
                                            : DLDevice{tensor.is_gpu_pinned() ? kDLCUDAHost : kDLExtDev, 0};
  return ffi::Tensor::FromNDAlloc(Owner{tensor}, ffi::Shape(tensor.shape()), dlpack_dtype(tensor.dtype()),
                                  device);
}

// What empty() has made during this thread's call. The results are among them.
thread_local std::vector<std::pair<ffi::Tensor, paddle::Tensor>> made;

ffi::Tensor empty(ffi::TensorView like, ffi::Shape shape, ffi::String dtype) {
  const DLDevice device = like.device();
  const auto place = device.device_type == kDLCUDA ? phi::Place(phi::AllocationType::GPU, device.device_id)
                                                   : phi::Place(phi::AllocationType::CPU);
  const auto tensor =
      paddle::experimental::empty(Shape(shape.begin(), shape.end()), dtype_named(dtype), place);
  return made.emplace_back(view_of(tensor), tensor).first;
}

// The results are out [tokens, out_sizes...] and a log-sum-exp [tokens, lse_heads].
// The first of `read` has a row for each token.
std::vector<paddle::Tensor> run(const std::vector<paddle::Tensor>& read, Written& first, Written& second,
                                Written& third, Written& fourth, const std::string& description, const Sizes&,
                                const std::string&, int64_t) {
  struct Release {
    ~Release() { made.clear(); }
  } release;
  try {
    ffi::Array<ffi::Tensor> tensors;
    for (const auto& tensor : read) tensors.push_back(view_of(tensor));
    for (Written* tensor : {&first, &second, &third, &fourth})
      if (*tensor) tensors.push_back(view_of(**tensor));
    const auto returned = ffi::Function::GetGlobalRequired("fd_attention.static.run")(description, tensors);
    std::vector<paddle::Tensor> results;
    for (const auto& result : returned.cast<ffi::Array<ffi::Tensor>>())
      for (const auto& [view, tensor] : made)
        if (view.same_as(result)) results.push_back(tensor);
    return results;
  } catch (const ffi::Error& error) {
    const std::string kind = error.kind();
    fail(error.message(), kind == "ValueError" || kind == "TypeError");
  }
}

using WrittenShape = const paddle::optional<Shape>&;
std::vector<Shape> shapes(const std::vector<Shape>& read, WrittenShape, WrittenShape, WrittenShape,
                          WrittenShape, const std::string&, const Sizes& out_sizes, const std::string&,
                          int64_t lse_heads) {
  Shape out = {read[0].empty() ? 0 : read[0][0]};
  out.insert(out.end(), out_sizes.begin(), out_sizes.end());
  return {out, {out[0], lse_heads}};
}

using WrittenDtype = const paddle::optional<DataType>&;
std::vector<DataType> dtypes(const std::vector<DataType>&, WrittenDtype, WrittenDtype, WrittenDtype,
                             WrittenDtype, const std::string&, const Sizes&, const std::string& out_dtype,
                             int64_t) {
  return {dtype_named(out_dtype), DataType::FLOAT32};
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::Function::SetGlobal("fd_attention.static.empty", ffi::Function::FromTyped(empty));
}

using paddle::Optional;
PD_BUILD_OP(fd_attention)
    .Inputs({paddle::Vec("read"), Optional("w0"), Optional("w1"), Optional("w2"), Optional("w3")})
    .Outputs({"out", "lse", Optional("w0_out"), Optional("w1_out"), Optional("w2_out"), Optional("w3_out")})
    .Attrs({"description: std::string", "out_sizes: std::vector<int>", "out_dtype: std::string",
            "lse_heads: int64_t"})
    .SetInplaceMap({{Optional("w0"), Optional("w0_out")},
                    {Optional("w1"), Optional("w1_out")},
                    {Optional("w2"), Optional("w2_out")},
                    {Optional("w3"), Optional("w3_out")}})
    .SetKernelFn(PD_KERNEL(run))
    .SetInferShapeFn(PD_INFER_SHAPE(shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(dtypes));
