// The tensors of a folder's model.safetensors, or of the shards that its index lists.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "floats.h"
#include "json.h"

class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder);

  // Refuses a tensor of any other shape. Two sizes at most, each up to 2^30.
  Bytes read(const std::string& name, const std::vector<int64_t>& shape, const FloatType& type) const;

 private:
  struct File {
    std::filesystem::path path;
    Json header;
    int64_t data_begin, data_bytes;
  };

  static File open(const std::filesystem::path& path);

  std::filesystem::path folder_;
  std::map<std::string, File> files_;
  std::map<std::string, std::string> file_of_tensor_;
};
