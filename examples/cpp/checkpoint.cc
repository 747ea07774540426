#include "checkpoint.h"

#include <algorithm>
#include <fstream>

#include "error.h"

Checkpoint::Checkpoint(const std::filesystem::path& folder) : folder_(folder) {
  const auto index = folder / "model.safetensors.index.json";
  if (!exists(index)) {
    const std::string only = "model.safetensors";
    const File& file = files_.emplace(only, open(folder / only)).first->second;
    for (const std::string& tensor : file.header.keys()) file_of_tensor_[tensor] = only;
    return;
  }
  const Json shards = Json::read(index)["weight_map"];
  for (const std::string& tensor : shards.keys()) {
    const std::string shard = file_of_tensor_[tensor] = shards[tensor].text();
    if (shard.find('/') != std::string::npos) shards[tensor].refuse("a file in the same folder");
    if (!files_.count(shard)) files_.emplace(shard, open(folder / shard));
  }
}

// A file is the header's length in 8 bytes, the header, and the data. All are little-endian, as the host is.
Checkpoint::File Checkpoint::open(const std::filesystem::path& path) {
  if (!is_regular_file(path)) fail("there is no file ", path.string());
  std::ifstream stream(path, std::ios::binary);
  if (!stream) fail("cannot read ", path.string());
  const int64_t rest = static_cast<int64_t>(file_size(path)) - 8;
  int64_t length = -1;
  stream.read(reinterpret_cast<char*>(&length), 8);
  if (length < 0 || length > std::min(rest, Json::kMaxBytes)) {
    fail(path.string(), " is damaged: it does not begin with the length of a header that it holds");
  }
  std::string header(length, '\0');
  if (!stream.read(header.data(), length)) fail("cannot read ", path.string());
  return {path, Json::parse(header, path.string()), 8 + length, rest - length};
}

Bytes Checkpoint::read(const std::string& name, const std::vector<int64_t>& shape,
                       const FloatType& type) const {
  const auto found = file_of_tensor_.find(name);
  if (found == file_of_tensor_.end()) fail(folder_.string(), " has no tensor ", name);
  const File& file = files_.at(found->second);
  const Json entry = file.header[name];

  const std::string stored_name = entry["dtype"].text();
  const auto stored =
      std::find_if(std::begin(kFloatTypes), std::end(kFloatTypes),
                   [&](const FloatType& each) { return stored_name == each.safetensors_name; });
  if (stored == std::end(kFloatTypes)) entry["dtype"].refuse("F32, BF16 or F16");

  std::vector<int64_t> stored_shape;
  for (const Json& size : entry["shape"].items()) stored_shape.push_back(size.integer(0, INT64_MAX));
  std::string wanted;
  int64_t bytes = stored->bytes();
  for (const int64_t size : shape) {
    wanted += (wanted.empty() ? "" : ",") + std::to_string(size);
    bytes *= size;
  }
  if (stored_shape != shape) entry["shape"].refuse("[" + wanted + "] by config.json");

  const std::vector<Json> offsets = entry["data_offsets"].items();
  if (offsets.size() != 2) entry["data_offsets"].refuse("a beginning and an end");
  const int64_t begin = offsets[0].integer(0, INT64_MAX), end = offsets[1].integer(0, INT64_MAX);
  if (end - begin != bytes) entry["data_offsets"].refuse(std::to_string(bytes) + " bytes between them");
  if (end > file.data_bytes) fail(file.path.string(), " is damaged: it ends before ", name, " does");

  Bytes values(bytes);
  std::ifstream stream(file.path, std::ios::binary);
  if (!stream.seekg(file.data_begin + begin).read(values.data(), bytes))
    fail("cannot read ", file.path.string());
  return convert(std::move(values), *stored, type);
}
