#include <map>

// Loads the current device's code objects onto it. Make one a device, before any stream capture.
// Any thread may launch. Code is never unloaded, since a captured graph may use it.
// `folder` holds the code objects, and is not needed where they are embedded.
class Launcher {
 public:
  // Throws nothing: see `error`.
  explicit Launcher(std::nothrow_t, const std::string& folder = "", bool allow_unverified = false)
      : allow_unverified_(allow_unverified) {
    if ((error_ = load(folder))) device_ = nullptr;
  }

#ifdef __cpp_exceptions
  explicit Launcher(const std::string& folder = "", bool allow_unverified = false)
      : Launcher(std::nothrow, folder, allow_unverified) {
    error_.raise();
  }

  template <class Problem>
  void launch(const Plan<Problem>& plan, const typename Problem::Tensors& tensors, driver::Stream stream = {}) const {
    try_launch(plan, tensors, stream).raise();
  }
#endif

  // Why nothing was loaded, if so.
  const Error& error() const { return error_; }

  // The header's device whose code was loaded, or null. Unless `exact`, it only resembles the current one.
  const Device* device() const { return device_; }
  bool exact() const { return exact_; }

  template <class Problem>
  std::optional<Plan<Problem>> select(const Problem& problem, i64 max_workspace_bytes = INT64_MAX) const {
    auto plan = device_ ? select_on(*device_, problem, max_workspace_bytes) : std::nullopt;
    if (plan && !exact_) plan->tuned = plan->from_range = false, plan->gain_over_vendor = 0;
    return plan;
  }

  template <class Problem>
  Error try_launch(const Plan<Problem>& plan, const typename Problem::Tensors& tensors,
                   driver::Stream stream = {}) const {
    if (error_) return error_;
    if (const Device* wanted = plan.instance->device; wanted != device_)
      return {std::string("the plan is for ") + wanted->name + ", and the launcher for " + device_->name, true};
    if (!plan.verified && !allow_unverified_)
      return {std::string(plan.instance->name) + " has not been verified on " + device_->name};
    constexpr i64 count = sizeof tensors / sizeof(void*);
    std::uintptr_t bases[count];
    std::memcpy(bases, &tensors, sizeof bases);
    // All are checked before any kernel starts.
    i64 bad = -1;
    auto check = [&](const Address& address) {
      bool is_workspace = address.tensor == count - 1;
      std::uintptr_t base = bases[address.tensor];
      if ((!base && !(is_workspace && !plan.workspace_bytes)) || base % (is_workspace ? 256 : plan.alignment_bytes))
        bad = address.tensor;
    };
    for (const Step& step : plan.steps) {
      for (const Address& pointer : step.pointers) check(pointer);
      for (const TensorMap& map : step.maps) check(map.address);
    }
    if (bad >= 0) return {"tensor " + std::to_string(bad) + " of the plan is null or misaligned", true};

    auto resolve = [&](const Address& address) { return bases[address.tensor] + address.offset_bytes; };
    const auto& functions = functions_[plan.instance - instances().data()];
    for (const Step& step : plan.steps) {
      alignas(64) i64 arguments[512];
      std::memcpy(arguments, step.arguments.data(), step.arguments.size() * sizeof(i64));
      for (const Address& pointer : step.pointers) arguments[pointer.at / 8] = i64(resolve(pointer));
      for (const TensorMap& map : step.maps)
        if (Error error = driver::encode(map, resolve(map.address), arguments + map.address.at / 8)) return error;
      if (Error error = driver::launch(functions[step.entry], step, arguments, stream)) return error;
    }
    return {};
  }

 private:
  Error load(const std::string& folder) {
    Hardware here;
    if (Error error = driver::describe(here)) return error;
    if (!(device_ = nearest_device(here))) {
      std::string message = "no code for " + (here.archs.empty() ? "this processor" : here.archs[0]) + ", only for";
      for (const Device& device : devices()) message += std::string(" ") + device.name;
      return {message};
    }
    exact_ = is_device(here, *device_);
    std::map<std::string, driver::Module> modules;
    for (const Instance& instance : instances()) {
      auto& functions = functions_.emplace_back();
      if (instance.device != device_) continue;
      auto [module, is_new] = modules.try_emplace(instance.file);
      if (Error error = is_new ? load_code(instance, folder, module->second) : Error{}) return error;
      for (const auto& entry : instance.entries)
        if (Error error = driver::find(module->second, entry, functions.emplace_back())) return error;
    }
    return {};
  }

  static Error load_code(const Instance& instance, const std::string& folder, driver::Module& module) {
    if (const char* image = embedded_code(instance.file)) return driver::load_image(image, instance, module);
    if (code_is_embedded) return {"the embedded code is not the code that this header was generated with"};
    if (folder.empty()) return {"name the folder of the code objects, or generate with --embed", true};
    const std::string path = folder + "/" + instance.file;
    if (Error error = check_code(instance, path)) return error;
    return driver::load_file(path, module);
  }

  std::vector<std::vector<driver::Function>> functions_;  // by instance
  const Device* device_ = nullptr;
  Error error_;
  bool exact_ = false, allow_unverified_;
};
