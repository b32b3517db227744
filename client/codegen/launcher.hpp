#include <fstream>
#include <map>

// Another kernel under the same file name may have the same symbols, and would run with this one's arguments.
inline void check_code(const Instance& instance, const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path);
  std::uint32_t table[256], crc = ~0u;
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit) table[byte] = (table[byte] >> 1) ^ (table[byte] & 1 ? 0xedb88320u : 0);
  }
  std::vector<char> content(instance.file_bytes + 1);
  content.resize(file.read(content.data(), content.size()).gcount());
  for (unsigned char byte : content) crc = table[(crc ^ byte) & 255] ^ (crc >> 8);
  if (i64(content.size()) != instance.file_bytes || ~crc != instance.file_crc32)
    throw std::runtime_error(path + " is not the code that this header was generated with");
}

// Loads the code objects onto the current device. Make one a device, before any stream capture.
// Any thread may launch. Code is never unloaded, since a captured graph may use it. Failures throw.
class Launcher {
 public:
  explicit Launcher(const std::string& folder, bool allow_unverified = false) : allow_unverified_(allow_unverified) {
    std::map<std::string, driver::Module> modules;
    for (const Instance& instance : instances()) {
      if (!modules.count(instance.file)) {
        const std::string path = folder + "/" + instance.file;
        check_code(instance, path);
        modules[instance.file] = driver::load(path);
      }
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
