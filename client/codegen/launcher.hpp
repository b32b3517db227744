#include <map>

// Loads the code objects onto the current device. Make one a device, before any stream capture.
// Any thread may launch. Code is never unloaded, since a captured graph may use it. Failures throw.
class Launcher {
 public:
  explicit Launcher(const std::string& folder, bool allow_unverified = false) : allow_unverified_(allow_unverified) {
    std::map<std::string, driver::Module> modules;
    for (const Instance& instance : instances()) {
      if (!modules.count(instance.file)) modules[instance.file] = driver::load(folder + "/" + instance.file);
      auto& functions = functions_.emplace_back();
      for (const auto& entry : instance.entries) functions.push_back(driver::find(modules[instance.file], entry));
    }
  }

  template <class Problem>
  void launch(const Plan<Problem>& plan, const typename Problem::Tensors& tensors, driver::Stream stream = {}) const {
    if (!plan.verified && !allow_unverified_)
      throw std::runtime_error(std::string(plan.instance->name) + " has not been verified on " + device_name);
    constexpr size_t count = sizeof tensors / sizeof(void*);
    std::uintptr_t bases[count];
    std::memcpy(bases, &tensors, sizeof bases);
    auto resolve = [&](const Address& address) {
      bool is_workspace = address.tensor == count - 1;
      std::uintptr_t base = bases[address.tensor];
      if ((!base && !(is_workspace && !plan.workspace_bytes)) || base % (is_workspace ? 256 : plan.alignment_bytes))
        throw std::invalid_argument("tensor " + std::to_string(address.tensor) + " of the plan is null or misaligned");
      return base + address.offset_bytes;
    };
    // All are checked before any kernel starts.
    for (const Step& step : plan.steps) {
      for (const Address& pointer : step.pointers) resolve(pointer);
      for (const TensorMap& map : step.maps) resolve(map.address);
    }
    for (const Step& step : plan.steps) {
      alignas(64) i64 arguments[512];
      std::memcpy(arguments, step.arguments.data(), step.arguments.size() * sizeof(i64));
      for (const Address& pointer : step.pointers) arguments[pointer.at / 8] = i64(resolve(pointer));
      for (const TensorMap& map : step.maps) driver::encode(map, resolve(map.address), arguments + map.address.at / 8);
      driver::launch(functions_[plan.instance - instances().data()][step.entry], step, arguments, stream);
    }
  }

 private:
  std::vector<std::vector<driver::Function>> functions_;
  bool allow_unverified_;
};
