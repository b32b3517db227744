#include <fstream>
#include <map>
#include <new>
#include <stdexcept>

// True if something failed.
struct [[nodiscard]] Error {
  std::string message;
  bool bad_argument = false;

  explicit operator bool() const { return !message.empty(); }
#ifdef __cpp_exceptions
  void raise() const {
    if (bad_argument) throw std::invalid_argument(message);
    if (*this) throw std::runtime_error(message);
  }
#endif
};

// What a driver says of the current device.
struct Hardware {
  std::vector<std::string> archs;  // whose code it runs, its own first
  int units = 0;                   // 0 on the cpu, where the caller decides how many cores work
  std::string product;
};

// The last part of a device's name, as `model_name` in kernels/device.py makes it.
inline std::string model_name(std::string product) {
  for (char& letter : product)
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  for (const char* mark : brand_marks)
    for (size_t at; (at = product.find(mark)) != product.npos;) product.replace(at, std::strlen(mark), " ");
  std::string model, word;
  for (char letter : product + " ") {
    if ((letter >= 'a' && letter <= 'z') || (letter >= '0' && letter <= '9')) {
      word += letter;
    } else if (!word.empty()) {
      if (!std::count(std::begin(brand_words), std::end(brand_words), word)) model += (model.empty() ? "" : "-") + word;
      word.clear();
    }
  }
  for (const auto& [spelled, meant] : model_aliases)
    if (size_t at = model.find(spelled); at != model.npos) model.replace(at, std::strlen(spelled), meant);
  return model.substr(0, model.find_last_not_of('-', longest_model - 1) + 1);
}

// Whether the device's timings are of this hardware. One with no model stands for all models.
inline bool is_device(const Hardware& here, const Device& device) {
  if (here.archs.empty() || here.archs[0] != device.arch) return false;
  return !here.units || (here.units == device.units && (!*device.model || model_name(here.product) == device.model));
}

// The header's device that this hardware is, or else the most alike whose code it runs, or else null.
inline const Device* nearest_device(const Hardware& here) {
  auto rank = [&](const Device& device) {
    size_t arch = std::find(here.archs.begin(), here.archs.end(), device.arch) - here.archs.begin();
    return std::tuple(arch, !is_device(here, device), std::abs(device.units - here.units), !*device.model);
  };
  auto nearer = [&](const Device& one, const Device& other) { return rank(one) < rank(other); };
  const Device& nearest = *std::min_element(devices().begin(), devices().end(), nearer);
  return std::get<0>(rank(nearest)) < here.archs.size() ? &nearest : nullptr;
}

// Another kernel under the same file name may have the same symbols, and would run with this one's arguments.
inline Error check_code(const Instance& instance, const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return {"cannot open " + path};
  std::uint32_t table[256], crc = ~0u;
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit) table[byte] = (table[byte] >> 1) ^ (table[byte] & 1 ? 0xedb88320u : 0);
  }
  std::vector<char> content(instance.file_bytes + 1);
  content.resize(file.read(content.data(), content.size()).gcount());
  for (unsigned char byte : content) crc = table[(crc ^ byte) & 255] ^ (crc >> 8);
  if (i64(content.size()) != instance.file_bytes || ~crc != instance.file_crc32)
    return {path + " is not the code that this header was generated with"};
  return {};
}
