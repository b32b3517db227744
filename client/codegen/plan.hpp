#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <string>
#include <vector>

using i64 = std::int64_t;

// Of a size that has not been given. Leading dimensions and strides then are those of packed tensors.
inline constexpr i64 unset = -1;

// One that the header has results of.
struct Device {
  const char *name, *arch;
  int units;
  const char *model, *toolchain;
};

inline const std::vector<Device>& devices();

// Null if the header has none of that name.
inline const Device* find_device(const std::string& name) {
  for (const Device& device : devices())
    if (name == device.name) return &device;
  return nullptr;
}

struct Instance {
  struct Entry {
    const char* symbol;
    int shared_bytes;
  };
  const char *name, *id, *file;
  i64 file_bytes;
  std::uint32_t file_crc32;
  std::vector<Entry> entries;
  const Device* device;
};

inline const std::vector<Instance>& instances();

// An address in one of the tensors, which goes at byte `at` of a kernel's arguments.
struct Address {
  i64 at, tensor, offset_bytes;
};

struct TensorMap {
  Address address;
  i64 element_bytes, swizzle_bytes;
  std::vector<i64> shape, strides_bytes, box, lower_corner, upper_corner, element_strides;
};

struct Step {
  i64 entry, threads, cluster, shared_bytes;
  bool overlap;
  i64 grid[3];
  std::vector<i64> arguments;
  std::vector<Address> pointers;
  std::vector<TensorMap> maps;
};

// How to run one problem. It holds no addresses, so keep it for as long as the sizes recur.
template <class Problem> struct Plan {
  const Instance* instance;
  bool tuned;       // it won on this very problem, or on the sizes around it in a tuned range
  bool from_range;  // the latter
  bool verified;    // it was checked on this kind of device, as this toolchain compiles it
  // The vendor library's time over this instance's, where the two were timed side by side; else 0.
  // From a range, it is the least that is expected in the problem's interval.
  double gain_over_vendor;
  i64 workspace_bytes, alignment_bytes;
  std::vector<Step> steps;
};

// Python's integer arithmetic, within 64 bits. `ok` turns false where that is not enough.
struct Checked {
  bool ok = true;
  i64 fail() { return ok = false, 1; }
  i64 add(i64 a, i64 b) { return __builtin_add_overflow(a, b, &a) ? fail() : a; }
  i64 sub(i64 a, i64 b) { return __builtin_sub_overflow(a, b, &a) ? fail() : a; }
  i64 mul(i64 a, i64 b) { return __builtin_mul_overflow(a, b, &a) ? fail() : a; }
  i64 div(i64 a, i64 b) { return b == 0 || a == INT64_MIN ? fail() : a / b - (a % b != 0 && (a < 0) != (b < 0)); }
  i64 mod(i64 a, i64 b) { return sub(a, mul(div(a, b), b)); }
  i64 abs(i64 a) { return a < 0 ? sub(0, a) : a; }
  i64 two_to(i64 a) { return a < 0 || a > 62 ? fail() : i64(1) << a; }
  i64 bit_length(i64 a) { return a ? 64 - __builtin_clzll(abs(a)) : 0; }
};

template <class Problem> struct Row {
  Problem problem;
  int instance;
  bool tuned, from_range, verified;
  double gain_over_vendor;
};

using Sizes = std::array<i64, 2>;  // along the axes of a range

// Sizes of a tuned range, and an instance for them. An interval's winner comes before its stand-ins.
struct Interval {
  int range;
  i64 first[2], last[2];
  int instance;
  bool verified;
  double gain_over_vendor;
};

// A header may hold hundreds of recipes, of which a plan runs a few, once. Optimising them would take minutes.
#ifdef __clang__
#define TILEPICK_RECIPE [[clang::optnone]]
#else
#define TILEPICK_RECIPE [[gnu::optimize("O0")]]
#endif

// Generated for each kind of problem: its rows and intervals; `complete`, which checks a problem and fills in what is
// unset; `fill`, which makes an instance's plan for a problem, or refuses; `layer_of`, which gives the sizes that no
// range varies, as `layers` has them for each range; and `sizes_in`, which says where a problem lies in a range, or
// gives -1 if it is of another layer.
template <class Problem> struct Table;
