// An op's arguments, declared once. The C struct, the TVM-FFI function, the PyTorch schema and the XLA
// operand map all derive from this.
//
// An op is a struct. Its members are the arguments, their initialisers are the defaults, and `declare` names
// them. The order of declaration is the order in C and in TVM-FFI, so a new argument goes last.
#pragma once

#include <tvm/ffi/c_api.h>

#include <string>
#include <string_view>
#include <vector>

#include "ffi/runtime/tensor.h"

namespace kernrt::ffi {

enum class Kind { kInput, kOutput, kUpdated, kScratch, kInt, kFloat, kBool, kText };

struct Argument {
  const char* name;
  const char* doc;
  Kind kind;
  size_t offset;  // of the member in the op's struct
  bool is_optional = false;
  bool is_rowwise = false;
  bool in_c_struct = true;

  bool is_tensor() const { return kind <= Kind::kScratch; }
  bool is_written() const { return is_tensor() && kind != Kind::kInput; }

  // A tensor that may be left out.
  Argument& optional() { return is_optional = true, *this; }
  // A tensor whose leading axes are independent rows. If the op's rowwise tensors all gain a leading axis,
  // the op computes what a loop over that axis would; this is how `jax.vmap` avoids the loop.
  Argument& rowwise() { return is_rowwise = true, *this; }
  // Supplied by a handle in C, or private to tests.
  Argument& not_in_c_struct() { return in_c_struct = false, *this; }
};

class Declaration {
 public:
  // `prototype` is a default-constructed op that outlives the declaration.
  Declaration(const char* name, const void* prototype) : name_(name), prototype_(prototype) {}

  void doc(const char* text) { doc_ = text; }
  Argument& input(const char* name, const Tensor& member, const char* doc);
  Argument& output(const char* name, const Tensor& member, const char* doc);
  Argument& updated(const char* name, const Tensor& member, const char* doc);
  Argument& scratch(const Tensor& member);
  Argument& option(const char* name, const int64_t& member, const char* doc);
  Argument& option(const char* name, const double& member, const char* doc);
  Argument& option(const char* name, const bool& member, const char* doc);
  Argument& option(const char* name, const std::string_view& member, const char* doc);

  const char* name() const { return name_; }
  const std::vector<Argument>& arguments() const { return arguments_; }
  std::string to_json(std::string_view form) const;

  // Each fills in `op`, an instance of the declared struct. Arguments that are not given keep their values.
  void read_ffi(const TVMFFIAny* values, int count, void* op) const;
  void read_c_struct(const void* c_struct, void* op) const;
  // "name=value,name=value". Text members point into `text`.
  void read_text(std::string_view text, void* op) const;

  // Writes the defaults into a C struct of `size` bytes: that of the header which the caller compiled with.
  void init_c_struct(void* c_struct, size_t size) const;

 private:
  Argument& add(const char* name, const void* member, const char* doc, Kind kind);

  const char* name_;
  const void* prototype_;
  const char* doc_ = "";
  std::vector<Argument> arguments_;
};

std::string_view text_from(const TVMFFIAny& value, const char* name);

template <class T>
T& member_of(void* op, const Argument& argument) {
  return *reinterpret_cast<T*>(static_cast<char*>(op) + argument.offset);
}

template <class T>
const T& member_of(const void* op, const Argument& argument) {
  return *reinterpret_cast<const T*>(static_cast<const char*>(op) + argument.offset);
}

template <class Op>
const Declaration& declaration_of() {
  static const Op prototype{};
  static const Declaration declaration = [] {
    Declaration declared(Op::kName, &prototype);
    prototype.declare(declared);
    return declared;
  }();
  return declaration;
}

}  // namespace kernrt::ffi
