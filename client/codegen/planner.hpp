#include <map>
#include <optional>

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
    static const auto layers = [] {
      std::map<typename Known::Layer, std::vector<std::vector<Interval>>> all;
      for (const Interval& each : Known::intervals) {
        auto& ranges = all[Known::layers[each.range]];
        if (ranges.empty() || ranges.back()[0].range != each.range) ranges.emplace_back();
        ranges.back().push_back(each);
      }
      return all;
    }();
    const auto layer = layers.find(Known::layer_of(problem_));
    if (layer == layers.end()) return false;
    for (const auto& intervals : layer->second) {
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
    static const auto trees = std::vector<RowTree<Problem>>(devices().begin(), devices().end());
    return device_ && trees[device_ - devices().data()].offer(problem_, [&](const Row<Problem>& row) {
      return takes(row.instance, false, false, row.verified, 0);
    });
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
