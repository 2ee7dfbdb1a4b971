// The creators, and the two functions by which TensorRT loads a plugin library.
#include "plugin.h"

namespace metafit {

class Creator final : public IPluginCreatorV3One {
 public:
  explicit Creator(const Op& op) : op_(op), defaults_(op.operation) {}

  const char* getPluginName() const noexcept override { return op_.name; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }
  const PluginFieldCollection* getFieldNames() noexcept override { return names_; }

  IPluginV3* createPlugin(const char*, const PluginFieldCollection* given,
                          TensorRTPhase) noexcept override {
    Fields fields(op_.operation);
    for (int at = 0; given && at < given->nbFields; ++at)
      if (!fields.read(given->fields[at])) {
        fail(op_, "an attribute is not one number of the right type");
        return nullptr;
      }
    return new (std::nothrow) Plugin(op_, fields);
  }

 private:
  Op op_;
  Fields defaults_;
  const PluginFieldCollection* names_ = defaults_.collection();
};

}  // namespace metafit

#define METAFIT_EXPORT extern "C" __attribute__((visibility("default")))

METAFIT_EXPORT void setLoggerFinder(nvinfer1::ILoggerFinder* finder) {
  metafit::logger_finder = finder;
}

METAFIT_EXPORT nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  using namespace metafit;
  static Creator correlation({"Correlation", Operation::kCorrelation});
  static Creator warp({"Warp", Operation::kWarp});
  static Creator compose_flow({"ComposeFlow", Operation::kComposeFlow});
  static Creator compose_warp({"ComposeFlowWarp", Operation::kComposeWarp});
  static IPluginCreatorInterface* const creators[] = {&correlation, &warp, &compose_flow,
                                                      &compose_warp};
  count = std::size(creators);
  return creators;
}
