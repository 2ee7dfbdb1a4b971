// One IPluginV3 class for every op: tensorrt/plugin.py and formats.py, in C++.
#pragma once

#include <algorithm>
#include <new>

#include "launch.h"
#include "ops.h"

namespace metafit {

class Plugin final : public IPluginV3,
                     public IPluginV3OneCore,
                     public IPluginV3OneBuild,
                     public IPluginV3OneRuntime {
 public:
  Plugin(const Op& op, const Fields& fields) : op_(op), fields_(fields) {}

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  Plugin* clone() noexcept override { return new (std::nothrow) Plugin(op_, fields_); }
  const char* getPluginName() const noexcept override { return op_.name; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }
  int32_t getNbOutputs() const noexcept override { return steps() ? 2 : 1; }

  // TensorRT adds the name, shapes and formats. Options take no time.
  const char* getTimingCacheID() noexcept override {
    std::snprintf(timing_id_, sizeof timing_id_, "%d", fields_.layout());
    return timing_id_;
  }

  const PluginFieldCollection* getFieldsToSerialize() noexcept override {
    return fields_.collection();
  }

  int32_t getOutputDataTypes(DataType* outputs, int32_t, const DataType* inputs,
                             int32_t count) const noexcept override {
    if (count != input_count()) return fail(op_, "has the wrong number of inputs");
    for (int at = 0; at < count; ++at)
      if (!takes(at, inputs[at], inputs[0]))
        return fail(op_, "takes tensors in FP16 or FP32, and flows in FP32 only");
    for (int at = 0; at < getNbOutputs(); ++at) outputs[at] = inputs[at];
    return 0;
  }

  int32_t getOutputShapes(const DimsExprs* inputs, int32_t count, const DimsExprs*, int32_t,
                          DimsExprs* outputs, int32_t, IExprBuilder& builder) noexcept override {
    if (count != input_count()) return fail(op_, "has the wrong number of inputs");
    for (int at = 0; at < count; ++at)
      if (inputs[at].nbDims != 4) return fail(op_, "takes tensors of shape N x C x H x W");
    DimsExprs shape = inputs[1];
    shape.d[0] = inputs[0].d[0];
    if (fields_.doubles())
      for (const int axis : {2, 3})
        shape.d[axis] = builder.operation(DimensionOperation::kSUM, *shape.d[axis], *shape.d[axis]);
    for (int at = 0; at < getNbOutputs(); ++at) outputs[at] = shape;
    outputs[0].d[1] = is(Operation::kCorrelation) ? builder.constant(costs()) : inputs[0].d[1];
    return 0;
  }

  bool supportsFormatCombination(int32_t at, const DynamicPluginTensorDesc* tensors, int32_t,
                                 int32_t) noexcept override {
    const PluginTensorDesc& offer = tensors[at].desc;
    if (!takes(at, offer.type, tensors[0].desc.type)) return false;
    const bool half = offer.type == DataType::kHALF, wide = offer.dims.d[1] >= 8;
    if (fields_.is_private(at)) return offer.format == TensorFormat::kLINEAR;
    if (fields_.layout() && (half || wide)) return offer.format == TensorFormat::kHWC;
    if (half && offer.format == TensorFormat::kHWC8) return true;
    return offer.format == TensorFormat::kLINEAR && !(half && wide);
  }

  int32_t configurePlugin(const DynamicPluginTensorDesc* inputs, int32_t,
                          const DynamicPluginTensorDesc*, int32_t) noexcept override {
    return fit(inputs[0].max, inputs[1].max, inputs[input_count() - 1].max) ? 0
                                                                            : fail(op_, kMisfit);
  }

  Plugin* attachToContext(IPluginResourceContext*) noexcept override {
    Plugin* attached = clone();
    if (attached && check(attached->launcher_.load()) == 0) return attached;
    delete attached;
    return nullptr;
  }

  // The builder times plugins that it has attached to no context.
  int32_t onShapeChange(const PluginTensorDesc*, int32_t, const PluginTensorDesc*,
                        int32_t) noexcept override {
    return check(launcher_.load());
  }

  int32_t enqueue(const PluginTensorDesc* in, const PluginTensorDesc* out,
                  const void* const* inputs, void* const* outputs, void*,
                  cudaStream_t stream) noexcept override {
    const int64_t channels = is(Operation::kCorrelation) ? costs() : in[0].dims.d[1];
    if (!fit(in[0].dims, in[1].dims, in[input_count() - 1].dims) || out[0].dims.d[1] != channels)
      return fail(op_, kMisfit);
    const auto input = [&](int at) { return operand(at, in[at], inputs[at]); };
    const auto output = [&](int at) { return operand(input_count() + at, out[at], outputs[at]); };
    return check(launcher_.launch(op_.operation, input(0), input(1), output(0), fields_.option(),
                                  steps() ? input(2) : Operand{}, steps() ? output(1) : Operand{},
                                  stream));
  }

 private:
  static constexpr int kCosts = 49, kPaddedCosts = 56;
  static constexpr const char* kMisfit = "the shapes of its tensors do not fit together";

  bool is(Operation operation) const { return op_.operation == operation; }
  bool steps() const { return is(Operation::kComposeWarp); }
  int input_count() const { return steps() ? 3 : 2; }
  int costs() const { return fields_.pads_costs() ? kPaddedCosts : kCosts; }

  int32_t check(cudaError_t error) const {
    return error ? fail(op_, cudaGetErrorString(error)) : 0;
  }

  // Whether tensor `at`, counting inputs and then outputs, may have this type.
  bool takes(int at, DataType type, DataType first) const {
    // For each operation in turn: f is a flow, h either type, and = the type of the first.
    static constexpr const char* kTypes[] = {"h==", "hf=", "fhf", "hfh=f"};
    const char rule = kTypes[static_cast<int>(op_.operation)][at];
    if (rule == '=') return type == first;
    return type == DataType::kFLOAT || (rule == 'h' && type == DataType::kHALF);
  }

  // Of the first, the second and the last input.
  bool fit(const Dims& a, const Dims& b, const Dims& last) const {
    const auto same = [](const Dims& p, const Dims& q) { return std::equal(p.d, p.d + 4, q.d); };
    if (a.d[0] != b.d[0] || (!is(Operation::kCorrelation) && b.d[1] != 2)) return false;
    return is(Operation::kWarp) || same(steps() ? last : a, b);
  }

  Operand operand(int at, const PluginTensorDesc& tensor, const void* data) const {
    const auto extent = [&](int axis) { return static_cast<int>(tensor.dims.d[axis]); };
    const int step = tensor.format == TensorFormat::kHWC8 ? 8 : 1;
    const bool planar = tensor.format == TensorFormat::kLINEAR && !fields_.is_private(at);
    const int pitch = planar ? 0 : ceil_div(extent(1), step) * step;
    const int channels = at == 2 && fields_.pads_costs() ? kCosts : extent(1);
    const bool half = tensor.type == DataType::kHALF;
    return {data, extent(0), channels, extent(2), extent(3), pitch, half};
  }

  Op op_;
  Fields fields_;
  Launcher launcher_;
  char timing_id_[12];
};

}  // namespace metafit
