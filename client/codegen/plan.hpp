#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <optional>
#include <string>
#include <tuple>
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
// unset; `fill`, which makes an instance's plan for a problem, or refuses; and `sizes_in`, which says where a problem
// lies in a range, or gives -1 if it is of another layer.
template <class Problem> struct Table;

template <class Problem> auto logarithms(const Problem& problem) {
  std::array<i64, Table<Problem>::sizes> sizes;
  std::memcpy(sizes.data(), &problem, sizeof sizes);
  std::array<double, Table<Problem>::sizes> logs;
  for (size_t i = 0; i < sizes.size(); ++i) logs[i] = std::log1p(double(sizes[i]));
  return logs;
}

// Makes the plan of the first instance that can run a problem on one device.
template <class Problem> class Planner {
  using Known = Table<Problem>;

 public:
  Planner(const Device* device, const Problem& problem, i64 max_workspace_bytes)
      : device_(device), problem_(problem), max_workspace_bytes_(max_workspace_bytes) {}

  std::optional<Plan<Problem>> plan() {
    if (Known::complete(problem_) && (as_tuned() || in_a_range() || as_the_nearest())) return std::move(plan_);
    return std::nullopt;
  }

 private:
  bool here(int instance) const { return instances()[instance].device == device_; }

  bool takes(int instance, bool tuned, bool from_range, bool verified, double gain) {
    plan_ = {&instances()[instance], tuned, from_range, verified, gain, 0, 0, {}};
    return here(instance) && Known::fill(instance, problem_, plan_) && plan_.workspace_bytes <= max_workspace_bytes_;
  }

  static bool before(const Problem& a, const Problem& b) { return std::memcmp(&a, &b, sizeof a) < 0; }

  bool as_tuned() {
    static const auto sorted = [] {
      std::vector<const Row<Problem>*> tuned;
      for (const auto& row : Known::rows)
        if (row.tuned) tuned.push_back(&row);
      std::stable_sort(tuned.begin(), tuned.end(), [](auto a, auto b) { return before(a->problem, b->problem); });
      return tuned;
    }();
    auto at = std::partition_point(sorted.begin(), sorted.end(), [&](auto r) { return before(r->problem, problem_); });
    for (; at != sorted.end() && !before(problem_, (*at)->problem); ++at)
      if (takes((*at)->instance, true, (*at)->from_range, (*at)->verified, (*at)->gain_over_vendor)) return true;
    return false;
  }

  bool in_a_range() {
    static const auto ranges = [] {
      std::vector<std::vector<Interval>> all;
      for (const Interval& each : Known::intervals) {
        if (all.empty() || all.back()[0].range != each.range) all.emplace_back();
        all.back().push_back(each);
      }
      return all;
    }();
    for (const auto& intervals : ranges) {
      const Sizes sizes = Known::sizes_in(intervals[0].range, problem_);
      if (sizes[0] < 0) continue;
      for (const Interval& each : intervals) {
        auto within = [&](int axis) { return each.first[axis] <= sizes[axis] && sizes[axis] <= each.last[axis]; };
        if (within(0) && within(1) && takes(each.instance, true, true, each.verified, each.gain_over_vendor))
          return true;
      }
    }
    return false;
  }

  bool as_the_nearest() {
    static const auto places = [] {
      std::vector<decltype(logarithms(Problem{}))> all;
      for (const auto& row : Known::rows) all.push_back(logarithms(row.problem));
      return all;
    }();
    const auto place = logarithms(problem_);
    // Unverified, untuned, distance, row: each instance is ranked by the best of its rows.
    using Rank = std::tuple<bool, bool, double, size_t>;
    const Rank absent{true, true, std::numeric_limits<double>::max(), places.size()};
    std::vector<Rank> ranks(instances().size(), absent);
    for (size_t index = 0; index < places.size(); ++index) {
      const auto& row = Known::rows[index];
      if (!here(row.instance)) continue;
      double distance = 0;
      for (size_t i = 0; i < place.size(); ++i) distance += Known::weights[i] * std::abs(place[i] - places[index][i]);
      const Rank rank{distance != 0 && !row.verified, distance != 0 && !row.tuned, distance, index};
      if (rank < ranks[row.instance]) ranks[row.instance] = rank;
    }
    while (true) {
      Rank& rank = *std::min_element(ranks.begin(), ranks.end());
      if (rank == absent) return false;
      const auto& best = Known::rows[std::get<size_t>(rank)];
      if (takes(best.instance, false, false, best.verified, 0)) return true;
      rank = absent;
    }
  }

  const Device* device_;
  Problem problem_;
  i64 max_workspace_bytes_;
  Plan<Problem> plan_{};
};

// The winner of a tuned problem, or of its interval in a tuned range; else that of the nearest problem whose winner
// can run it; else a fallback. Empty if the sizes are not valid, or if nothing here runs them within the workspace.
template <class Problem>
std::optional<Plan<Problem>> select_on(const Device& device, const Problem& problem,
                                       i64 max_workspace_bytes = INT64_MAX) {
  return Planner<Problem>(find_device(device.name), problem, max_workspace_bytes).plan();  // `device` may be a copy
}
