#include "ffi/runtime/declaration.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <iomanip>

namespace kernrt::ffi {
namespace {

constexpr const char* kKindNames[] = {"input", "output", "updated", "scratch",
                                      "int",   "float",  "bool",    "text"};

// A C struct is its size, then one of these for each argument. All are 8 bytes, so there is no padding.
union Field {
  const DLTensor* tensor;
  int64_t integer;
  double real;
  const char* text;
};
static_assert(sizeof(Field) == 8 && sizeof(size_t) == 8);

[[noreturn]] void wrong_type(const char* name, const char* expected) {
  fail(ErrorKind::kType, name, " has the wrong type, expected ", expected);
}

const DLTensor* tensor_from(const TVMFFIAny& value, const Argument& argument) {
  if (value.type_index == kTVMFFIDLTensorPtr) return static_cast<const DLTensor*>(value.v_ptr);
  if (value.type_index == kTVMFFITensor) return TVMFFITensorGetDLTensorPtr(value.v_obj);
  wrong_type(argument.name, "an array");
}

template <class Number>
Number parse_number(std::string_view text, const Argument& argument) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  require(error == std::errc{} && end == text.end(), argument.name, " is '", text, "', expected ",
          std::is_integral_v<Number> ? "a 64-bit integer" : "a number");
  return number;
}

// Exact. JSON has no numbers that are not finite, so those are spelled as Python reads them.
std::string json_number(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "Infinity" : "-Infinity";
  char digits[32];
  return {digits, std::to_chars(digits, std::end(digits), value).ptr};
}

}  // namespace

std::string_view text_from(const TVMFFIAny& value, const char* name) {
  if (value.type_index == kTVMFFIRawStr) return value.v_c_str;
  if (value.type_index == kTVMFFISmallStr) return {value.v_bytes, value.small_str_len};
  if (value.type_index != kTVMFFIStr) wrong_type(name, "a string");
  const TVMFFIByteArray* bytes = TVMFFIBytesGetByteArrayPtr(value.v_obj);
  return {bytes->data, bytes->size};
}

Argument& Declaration::add(const char* name, const void* member, const char* doc, Kind kind) {
  const size_t offset = static_cast<const char*>(member) - static_cast<const char*>(prototype_);
  return arguments_.emplace_back(Argument{name, doc, kind, offset});
}

Argument& Declaration::input(const char* name, const Tensor& member, const char* doc) {
  return add(name, &member, doc, Kind::kInput);
}
Argument& Declaration::output(const char* name, const Tensor& member, const char* doc) {
  return add(name, &member, doc, Kind::kOutput);
}
Argument& Declaration::updated(const char* name, const Tensor& member, const char* doc) {
  return add(name, &member, doc, Kind::kUpdated);
}
Argument& Declaration::scratch(const Tensor& member) {
  return add("scratch", &member, "uint8 [bytes], of the queried size; may be dirty", Kind::kScratch)
      .optional();
}
Argument& Declaration::option(const char* name, const int64_t& member, const char* doc) {
  return add(name, &member, doc, Kind::kInt);
}
Argument& Declaration::option(const char* name, const double& member, const char* doc) {
  return add(name, &member, doc, Kind::kFloat);
}
Argument& Declaration::option(const char* name, const bool& member, const char* doc) {
  return add(name, &member, doc, Kind::kBool);
}
Argument& Declaration::option(const char* name, const std::string_view& member, const char* doc) {
  return add(name, &member, doc, Kind::kText);
}

std::string Declaration::to_json(std::string_view form) const {
  std::ostringstream json;
  json.imbue(std::locale::classic());
  json << std::boolalpha << "{\"name\":" << std::quoted(name_) << ",\"form\":" << std::quoted(form)
       << ",\"doc\":" << std::quoted(doc_) << ",\"arguments\":[";
  for (const Argument& argument : arguments_) {
    json << (&argument == arguments_.data() ? "" : ",") << "{\"name\":" << std::quoted(argument.name)
         << ",\"doc\":" << std::quoted(argument.doc)
         << ",\"kind\":" << std::quoted(kKindNames[static_cast<int>(argument.kind)])
         << ",\"optional\":" << argument.is_optional << ",\"rowwise\":" << argument.is_rowwise
         << ",\"in_c_struct\":" << argument.in_c_struct << ",\"default\":";
    switch (argument.kind) {
      case Kind::kInt: json << member_of<int64_t>(prototype_, argument); break;
      case Kind::kFloat: json << json_number(member_of<double>(prototype_, argument)); break;
      case Kind::kBool: json << member_of<bool>(prototype_, argument); break;
      case Kind::kText: json << std::quoted(member_of<std::string_view>(prototype_, argument)); break;
      default: json << "null";
    }
    json << '}';
  }
  json << "]}";
  return json.str();
}

void Declaration::read_ffi(const TVMFFIAny* values, int count, void* op) const {
  if (count > std::ssize(arguments_)) {
    fail(ErrorKind::kType, "got ", count, " arguments, expected at most ", arguments_.size());
  }
  for (int index = 0; index < count; ++index) {
    const Argument& argument = arguments_[index];
    const TVMFFIAny& value = values[index];
    if (value.type_index == kTVMFFINone) continue;
    const bool is_integer = value.type_index == kTVMFFIInt || value.type_index == kTVMFFIBool;
    switch (argument.kind) {
      case Kind::kInt:
        if (!is_integer) wrong_type(argument.name, "an integer");
        member_of<int64_t>(op, argument) = value.v_int64;
        break;
      case Kind::kFloat:
        if (!is_integer && value.type_index != kTVMFFIFloat) wrong_type(argument.name, "a number");
        member_of<double>(op, argument) = is_integer ? static_cast<double>(value.v_int64) : value.v_float64;
        break;
      case Kind::kBool:
        if (!is_integer) wrong_type(argument.name, "a bool");
        member_of<bool>(op, argument) = value.v_int64 != 0;
        break;
      case Kind::kText: member_of<std::string_view>(op, argument) = text_from(value, argument.name); break;
      default: member_of<Tensor>(op, argument) = Tensor(tensor_from(value, argument), argument.name);
    }
  }
}

void Declaration::read_c_struct(const void* c_struct, void* op) const {
  require(c_struct != nullptr, "the struct of arguments is NULL");
  size_t size;
  std::memcpy(&size, c_struct, sizeof size);
  const size_t known =
      sizeof size + sizeof(Field) * std::ranges::count(arguments_, true, &Argument::in_c_struct);
  require(size > sizeof size && size % sizeof(Field) == 0 && size <= known, "struct_size is ", size,
          ", expected at most ", known,
          ". Call the struct's _init first, and use a library no older than its header");

  size_t position = sizeof size;
  for (const Argument& argument : arguments_) {
    if (!argument.in_c_struct || position == size) continue;
    Field field;
    std::memcpy(&field, static_cast<const char*>(c_struct) + position, sizeof field);
    position += sizeof field;
    switch (argument.kind) {
      case Kind::kInt: member_of<int64_t>(op, argument) = field.integer; break;
      case Kind::kFloat: member_of<double>(op, argument) = field.real; break;
      case Kind::kBool: member_of<bool>(op, argument) = field.integer != 0; break;
      case Kind::kText:
        require(field.text != nullptr, argument.name, " is NULL, expected a string");
        member_of<std::string_view>(op, argument) = field.text;
        break;
      default: member_of<Tensor>(op, argument) = Tensor(field.tensor, argument.name);
    }
  }
}

void Declaration::read_text(std::string_view text, void* op) const {
  while (!text.empty()) {
    const std::string_view entry = text.substr(0, text.find(','));
    text.remove_prefix(std::min(text.size(), entry.size() + 1));
    const size_t equals = entry.find('=');
    require(equals != entry.npos, "the configuration holds '", entry, "', expected name=value");
    const std::string_view name = entry.substr(0, equals), value = entry.substr(equals + 1);
    const auto argument = std::ranges::find(arguments_, name, &Argument::name);
    require(argument != arguments_.end(), "the configuration names '", name, "', which is not an option");
    switch (argument->kind) {
      case Kind::kInt: member_of<int64_t>(op, *argument) = parse_number<int64_t>(value, *argument); break;
      case Kind::kFloat: member_of<double>(op, *argument) = parse_number<double>(value, *argument); break;
      case Kind::kBool: member_of<bool>(op, *argument) = parse_number<int64_t>(value, *argument) != 0; break;
      case Kind::kText: member_of<std::string_view>(op, *argument) = value; break;
      default: wrong_type(argument->name, "an array");
    }
  }
}

void Declaration::init_c_struct(void* c_struct, size_t size) const {
  if (c_struct == nullptr || size < sizeof size) return;
  std::memset(c_struct, 0, size);
  std::memcpy(c_struct, &size, sizeof size);
  size_t position = sizeof size;
  for (const Argument& argument : arguments_) {
    if (!argument.in_c_struct || position + sizeof(Field) > size) continue;
    Field field{};
    switch (argument.kind) {
      case Kind::kInt: field.integer = member_of<int64_t>(prototype_, argument); break;
      case Kind::kFloat: field.real = member_of<double>(prototype_, argument); break;
      case Kind::kBool: field.integer = member_of<bool>(prototype_, argument); break;
      case Kind::kText: field.text = member_of<std::string_view>(prototype_, argument).data(); break;
      default: break;
    }
    std::memcpy(static_cast<char*>(c_struct) + position, &field, sizeof field);
    position += sizeof field;
  }
}

}  // namespace kernrt::ffi
