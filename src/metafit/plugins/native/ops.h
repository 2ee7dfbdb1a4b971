// The custom ONNX nodes and their serialised fields, as in tensorrt/ops.py.
#pragma once

#include <NvInferRuntime.h>

#include <cstdio>
#include <cstring>

#include "plan.h"

namespace metafit {

using namespace nvinfer1;

inline constexpr const char* kNamespace = "metafit";
inline constexpr const char* kVersion = "1";

struct Op {
  const char* name;
  Operation operation;
};

// The fields of one node. `collection` points into this object.
class Fields {
 public:
  explicit Fields(Operation operation) : operation_(operation) {}

  const PluginFieldCollection* collection() {
    int count = 0;
    if (operation_ == Operation::kCorrelation)
      fields_[count++] = {"negative_slope", &negative_slope_, PluginFieldType::kFLOAT32, 1};
    if (operation_ == Operation::kWarp || operation_ == Operation::kComposeWarp)
      fields_[count++] = {"zero_padding", &zero_padding_, PluginFieldType::kINT32, 1};
    if (operation_ != Operation::kCorrelation)
      fields_[count++] = {"align_corners", &align_corners_, PluginFieldType::kINT32, 1};
    if (operation_ == Operation::kComposeWarp)
      fields_[count++] = {"doubles", &doubles_, PluginFieldType::kINT32, 1};
    fields_[count++] = {"layout", &layout_, PluginFieldType::kINT32, 1};
    collection_ = {count, fields_};
    return &collection_;
  }

  // False if `given` has one of our names, but not one number of its type.
  bool read(const PluginField& given) {
    const PluginFieldCollection* own = collection();
    for (int at = 0; at < own->nbFields; ++at) {
      const PluginField& field = own->fields[at];
      if (std::strcmp(field.name, given.name) != 0) continue;
      if (given.type != field.type || given.length != 1 || !given.data) return false;
      std::memcpy(const_cast<void*>(field.data), given.data, 4);
    }
    return true;
  }

  // The slope, or the flags of `Sampling` in tensors.py.
  float option() const {
    if (operation_ == Operation::kCorrelation) return negative_slope_;
    return (zero_padding_ ? 1 : 0) | (align_corners_ ? 0 : 2);
  }

  bool doubles() const { return doubles_; }

  // The flags of `MemoryFormat` in tensorrt/formats.py.
  int32_t layout() const { return layout_; }
  bool pads_costs() const { return layout_ & 2; }
  bool is_private(int at) const { return layout_ & 4 << at; }

 private:
  Operation operation_;
  float negative_slope_ = 1;
  int32_t zero_padding_ = 0, align_corners_ = 1, doubles_ = 0, layout_ = 0;
  PluginField fields_[4];
  PluginFieldCollection collection_{};
};

inline ILoggerFinder* logger_finder = nullptr;

// Tells TensorRT's logger, and returns what a plugin's method returns when it has failed.
inline int32_t fail(const Op& op, const char* cause) {
  if (ILogger* logger = logger_finder ? logger_finder->findLogger() : nullptr) {
    char message[256];
    std::snprintf(message, sizeof message, "%s::%s: %s", kNamespace, op.name, cause);
    logger->log(ILogger::Severity::kERROR, message);
  }
  return -1;
}

}  // namespace metafit
