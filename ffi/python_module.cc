// kernrt._native: describes a framework's arrays as DLTensors and calls a TVM-FFI function on the
// framework's stream, in one native step. It knows no framework and no op.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

namespace nb = nanobind;
using namespace nb::literals;

namespace {

constexpr size_t kMaxArguments = 48;
constexpr int kMaxAxes = 16;

using Handle = std::unique_ptr<void, decltype(&TVMFFIObjectDecRef)>;

[[noreturn]] void raise_ffi_error() {
  TVMFFIObjectHandle raised = nullptr;
  TVMFFIErrorMoveFromRaised(&raised);
  const Handle owner(raised, TVMFFIObjectDecRef);
  const TVMFFIErrorCell* error = TVMFFIErrorGetCellPtr(raised);
  const std::string kind(error->kind.data, error->kind.size),
      message(error->message.data, error->message.size);
  if (kind == "ValueError") throw nb::value_error(message.c_str());
  if (kind == "TypeError") throw nb::type_error(message.c_str());
  throw std::runtime_error(message);
}

Handle find_function(const std::string& name) {
  const TVMFFIByteArray bytes{name.data(), name.size()};
  TVMFFIObjectHandle function = nullptr;
  if (TVMFFIFunctionGetGlobal(&bytes, &function) != 0) raise_ffi_error();
  if (function == nullptr) throw std::runtime_error("no TVM-FFI function is named " + name);
  return {function, TVMFFIObjectDecRef};
}

void register_function(const std::string& name, uintptr_t address) {
  TVMFFIObjectHandle function = nullptr;
  if (TVMFFIFunctionCreate(nullptr, reinterpret_cast<TVMFFISafeCallType>(address), nullptr, &function) != 0)
    raise_ffi_error();
  const Handle owner(function, TVMFFIObjectDecRef);
  const TVMFFIByteArray bytes{name.data(), name.size()};
  if (TVMFFIFunctionSetGlobal(&bytes, function, /*allow_override=*/1) != 0) raise_ffi_error();
}

TVMFFIAny invoke(const Handle& function, TVMFFIAny* values, size_t count) {
  TVMFFIAny result{};
  if (TVMFFIFunctionCall(function.get(), values, static_cast<int32_t>(count), &result) != 0)
    raise_ffi_error();
  return result;
}

std::string call_for_text(const std::string& name, const std::string& argument) {
  TVMFFIAny value{.type_index = kTVMFFIRawStr, .v_c_str = argument.c_str()};
  const TVMFFIAny result = invoke(find_function(name), &value, !argument.empty());
  if (result.type_index == kTVMFFISmallStr) return {result.v_bytes, result.small_str_len};
  const Handle owner(result.v_obj, TVMFFIObjectDecRef);
  const TVMFFIByteArray* bytes = TVMFFIBytesGetByteArrayPtr(result.v_obj);
  return {bytes->data, bytes->size};
}

enum class Kind { kInput, kOutput, kUpdated, kScratch, kInt, kFloat, kBool, kText };

Kind parse_kind(const std::string& name) {
  constexpr const char* kNames[] = {"input", "output", "updated", "scratch", "int", "float", "bool", "text"};
  for (size_t index = 0; index < std::size(kNames); ++index) {
    if (name == kNames[index]) return static_cast<Kind>(index);
  }
  throw nb::value_error(("unknown kind of argument: " + name).c_str());
}

struct Function {
  struct Argument {
    std::string name;
    Kind kind;
    bool is_written() const { return kind == Kind::kOutput || kind == Kind::kUpdated; }
  };

  Function(const std::string& name, const std::string& key,
           const std::vector<std::pair<std::string, std::string>>& declared)
      : name(name),
        run(find_function("kernrt." + key)),
        dry_run(find_function("kernrt." + key + "_scratch_size")) {
    if (declared.size() > kMaxArguments) throw nb::value_error((name + " has too many arguments").c_str());
    for (const auto& [argument, kind] : declared) {
      arguments.push_back({argument, parse_kind(kind)});
      if (arguments.back().kind == Kind::kScratch) scratch_index = static_cast<int>(arguments.size()) - 1;
    }
  }

  std::string name;
  Handle run, dry_run;
  std::vector<Argument> arguments;
  int scratch_index = -1;
};

// The arguments of one call. Shapes are copied, since the call runs without the GIL.
struct Frame {
  struct Array {
    DLTensor tensor;
    int64_t shape[kMaxAxes], strides[kMaxAxes];
  };

  explicit Frame(const Function& function) : function(function) {}

  std::string subject(size_t index) const { return function.name + ": " + function.arguments[index].name; }

  [[noreturn]] void wrong_type(size_t index, nb::handle value, const std::string& expected) const {
    const std::string got = nb::inst_name(value).c_str();
    throw nb::type_error((subject(index) + " has type " + got + ", expected " + expected).c_str());
  }

  DLTensor& begin_array(size_t index, size_t ndim) {
    if (ndim > kMaxAxes) {
      const std::string count = std::to_string(ndim), limit = std::to_string(kMaxAxes);
      throw nb::value_error((subject(index) + " has " + count + " axes, expected at most " + limit).c_str());
    }
    Array& array = arrays[index];
    array.tensor = {.ndim = static_cast<int32_t>(ndim), .shape = array.shape, .strides = array.strides};
    values[index].type_index = kTVMFFIDLTensorPtr;
    values[index].v_ptr = &array.tensor;
    return array.tensor;
  }

  const Function& function;
  TVMFFIAny values[kMaxArguments];
  Array arrays[kMaxArguments];
};

// How to read and make one framework's arrays. _native.pyi documents the callbacks.
class Framework {
 public:
  Framework(std::string array_name, nb::object array_type, nb::object fresh_type, nb::object describe,
            nb::object allocate, nb::object current_stream)
      : array_name_(std::move(array_name)),
        array_type_(array_type),
        fresh_type_(fresh_type),
        describe_(describe),
        allocate_(allocate),
        current_stream_(current_stream) {
    if (describe.is_none()) {
      const nb::object capsule = array_type.attr("__dlpack_c_exchange_api__");
      exchange_ =
          static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
      if (exchange_ == nullptr) throw nb::python_error();
    }
  }

  // Returns the written arrays, in the order of their declaration.
  nb::list call(const Function& function, nb::tuple args) const {
    Frame frame(function);
    const nb::list written = read_arguments(frame, args);
    const size_t count = function.arguments.size();
    nb::object scratch;
    if (function.scratch_index >= 0) {
      if (const int64_t bytes = invoke(function.dry_run, frame.values, count).v_int64; bytes > 0) {
        scratch = allocate_(nb::make_tuple(bytes), "uint8", args[0]);
        read_array(frame, function.scratch_index, scratch);
      }
    }

    const DLDevice device = frame.arrays[0].tensor.device;
    const bool on_gpu = device.device_type == kDLCUDA;
    void* outer_stream = nullptr;
    if (on_gpu) TVMFFIEnvSetStream(kDLCUDA, device.device_id, stream_of(device), &outer_stream);
    TVMFFIAny result{};
    int status;
    {
      const nb::gil_scoped_release released;
      status = TVMFFIFunctionCall(function.run.get(), frame.values, static_cast<int32_t>(count), &result);
    }
    if (on_gpu) TVMFFIEnvSetStream(kDLCUDA, device.device_id, outer_stream, nullptr);
    if (status != 0) raise_ffi_error();
    return written;
  }

  // Checks the arguments, and returns the bytes of scratch that the call needs.
  int64_t dry_run(const Function& function, nb::tuple args) const {
    Frame frame(function);
    read_arguments(frame, args);
    return invoke(function.dry_run, frame.values, function.arguments.size()).v_int64;
  }

 private:
  bool is_array(nb::handle value) const {
    return value.type().is(array_type_) || nb::isinstance(value, array_type_);
  }

  // `args` has every declared argument but the scratch. The first is an array of this framework.
  nb::list read_arguments(Frame& frame, const nb::tuple& args) const {
    const Function& function = frame.function;
    if (args.size() + (function.scratch_index >= 0) != function.arguments.size()) {
      throw nb::type_error((function.name + ": wrong number of arguments").c_str());
    }
    if (!is_array(args[0])) frame.wrong_type(0, args[0], array_name_);
    nb::list written;
    for (size_t index = 0, next = 0; index < function.arguments.size(); ++index) {
      const Function::Argument& argument = function.arguments[index];
      frame.values[index] = {};
      if (argument.kind == Kind::kScratch) continue;
      nb::object value = args[next++];
      if (argument.kind > Kind::kScratch) {
        read_option(frame, index, value);
        continue;
      }
      if (value.type().is(fresh_type_)) value = allocate_(value[0], value[1], args[0]);
      if (!value.is_none()) read_array(frame, index, value);
      if (argument.is_written()) written.append(value);
    }
    return written;
  }

  void read_option(Frame& frame, size_t index, nb::handle value) const {
    TVMFFIAny& option = frame.values[index];
    const Kind kind = frame.function.arguments[index].kind;
    const char* expected = kind == Kind::kText    ? "a string"
                           : kind == Kind::kFloat ? "a number"
                           : kind == Kind::kBool  ? "a bool"
                                                  : "a 64-bit integer";
    // Converting an array to a number would wait for its device.
    const bool is_builtin =
        PyFloat_CheckExact(value.ptr()) || PyLong_Check(value.ptr()) || kind == Kind::kText;
    if (!is_builtin && is_array(value)) frame.wrong_type(index, value, expected);
    if (kind == Kind::kText) {
      option.type_index = kTVMFFIRawStr;
      Py_ssize_t size = 0;
      option.v_c_str = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
      if (option.v_c_str != nullptr && std::memchr(option.v_c_str, 0, size) != nullptr) {
        frame.wrong_type(index, value, "a string with no NUL in it");
      }
    } else if (kind == Kind::kFloat) {
      option.type_index = kTVMFFIFloat;
      option.v_float64 = PyFloat_AsDouble(value.ptr());
    } else {
      option.type_index = kTVMFFIInt;
      option.v_int64 = PyLong_AsLongLong(value.ptr());
    }
    if (PyErr_Occurred()) {
      PyErr_Clear();
      frame.wrong_type(index, value, expected);
    }
  }

  void read_array(Frame& frame, size_t index, nb::handle array) const {
    if (!is_array(array)) {
      frame.wrong_type(index, array, array_name_ + " like " + frame.function.arguments[0].name);
    }
    try {
      exchange_ ? read_exchanged(frame, index, array) : read_described(frame, index, array);
    } catch (nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      std::string reason = nb::str(error.value()).c_str();
      reason = reason.substr(0, reason.find('\n'));
      throw nb::type_error((frame.subject(index) + " cannot be used: " + reason).c_str());
    }
  }

  void read_exchanged(Frame& frame, size_t index, nb::handle array) const {
    DLTensor view;
    if (exchange_->dltensor_from_py_object_no_sync(array.ptr(), &view) != 0) throw nb::python_error();
    DLTensor& tensor = frame.begin_array(index, view.ndim);
    tensor.data = view.data;
    tensor.device = view.device;
    tensor.dtype = view.dtype;
    tensor.byte_offset = view.byte_offset;
    std::copy_n(view.shape, view.ndim, tensor.shape);
    std::copy_n(view.strides, view.ndim, tensor.strides);
  }

  void read_described(Frame& frame, size_t index, nb::handle array) const {
    const nb::tuple description = nb::cast<nb::tuple>(describe_(array));
    const nb::tuple shape = nb::borrow<nb::tuple>(description[1]);
    const nb::object byte_strides = description[2];
    DLTensor& tensor = frame.begin_array(index, shape.size());
    tensor.data = reinterpret_cast<void*>(nb::cast<uintptr_t>(description[0]));
    tensor.dtype = std::bit_cast<DLDataType>(nb::cast<uint32_t>(description[3]));
    const int gpu = nb::cast<int>(description[4]);
    tensor.device = gpu < 0 ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, gpu};
    if (frame.function.arguments[index].is_written() && !nb::cast<bool>(description[5])) {
      throw nb::value_error((frame.subject(index) + " is read-only, expected a writable array").c_str());
    }
    if (byte_strides.is_none()) tensor.strides = nullptr;
    const int64_t element = tensor.dtype.bits / 8;
    for (int axis = 0; axis < tensor.ndim; ++axis) {
      tensor.shape[axis] = nb::cast<int64_t>(shape[axis]);
      if (tensor.strides == nullptr) continue;
      const int64_t stride = nb::cast<int64_t>(nb::borrow<nb::tuple>(byte_strides)[axis]);
      if (stride % element != 0 && tensor.shape[axis] > 1) {
        const std::string got = " has a stride of " + std::to_string(stride) + " bytes";
        throw nb::value_error((frame.subject(index) + got + ", expected whole elements").c_str());
      }
      tensor.strides[axis] = stride / element;
    }
  }

  void* stream_of(DLDevice device) const {
    if (!exchange_) return reinterpret_cast<void*>(nb::cast<uintptr_t>(current_stream_(device.device_id)));
    void* stream = nullptr;
    if (exchange_->current_work_stream(kDLCUDA, device.device_id, &stream) != 0) throw nb::python_error();
    return stream;
  }

  std::string array_name_;
  nb::object array_type_, fresh_type_, describe_, allocate_, current_stream_;
  const DLPackExchangeAPI* exchange_ = nullptr;
};

// Asks for no format, which is what lets NumPy lend arrays of ml_dtypes' types.
uintptr_t address_of(nb::handle array) {
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES) != 0) throw nb::python_error();
  const auto address = reinterpret_cast<uintptr_t>(view.buf);
  PyBuffer_Release(&view);
  return address;
}

}  // namespace

NB_MODULE(_native, module) {
  // Frameworks' registries keep ops alive until the process ends.
  nb::set_leak_warnings(false);

  module.def("call_for_text", call_for_text, "name"_a, "argument"_a = "");
  module.def("register_function", register_function, "name"_a, "address"_a);
  module.def("address_of", address_of, "array"_a);
  nb::class_<Function>(module, "Function")
      .def(nb::init<const std::string&, const std::string&,
                    const std::vector<std::pair<std::string, std::string>>&>());
  nb::class_<Framework>(module, "Framework")
      .def(nb::init<std::string, nb::object, nb::object, nb::object, nb::object, nb::object>(),
           "array_name"_a, "array_type"_a, "fresh_type"_a, "describe"_a.none(), "allocate"_a,
           "current_stream"_a.none())
      .def("call", &Framework::call)
      .def("dry_run", &Framework::dry_run);
}
