// A checkpoint's tensors on the device.
#pragma once

#include <filesystem>

#include "config.h"
#include "floats.h"
#include "tensor.h"

struct Linear {
  Tensor weight, bias;
};

struct Layer {
  Tensor attention_norm, mlp_norm;
  Linear qkv, attention_out, gate_up, down;
};

struct Weights {
  // On the host, which has the ids, so that a lookup needs no kernel.
  Bytes embedding;
  std::vector<Layer> layers;
  Tensor final_norm;
  Linear head;
};

Weights load_weights(const std::filesystem::path& folder, const Config& config, DLDevice device,
                     const FloatType& type);
