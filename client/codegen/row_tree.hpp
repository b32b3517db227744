#include <bitset>
#include <cmath>
#include <queue>
#include <tuple>

// One device's rows as a k-d tree over the logarithms of their sizes, so that a search visits few of them.
template <class Problem> class RowTree {
  using Known = Table<Problem>;
  using Place = std::array<double, Known::sizes>;
  using Instances = std::bitset<Known::instance_count>;

 public:
  explicit RowTree(const Device& device) {
    std::vector<Point> points;
    for (int row = 0; row < int(std::size(Known::rows)); ++row)
      if (instances()[Known::rows[row].instance].device == &device)
        points.push_back({place_of(Known::rows[row].problem), row});
    nodes_.reserve(2 * points.size());
    if (!points.empty()) build(points.data(), points.data() + points.size());
  }

  // Offers each instance's best row until one is taken. The problem's own rows come first, then verified ones before
  // the rest, tuned ones before fallbacks, and near ones before far ones.
  template <class Takes> bool offer(const Problem& problem, Takes takes) const {
    const Place place = place_of(problem);
    std::vector<Rank> room;
    room.reserve(64);
    std::priority_queue pending(std::greater<>(), std::move(room));
    Instances untried = Instances().set();
    auto add = [&](int at) {
      if ((nodes_[at].instances & untried).any()) pending.push(rank(at, place));
    };
    if (!nodes_.empty()) add(0);
    while (!pending.empty()) {
      const int at = std::get<3>(pending.top());
      pending.pop();
      if (nodes_[at].second) {
        add(at + 1), add(nodes_[at].second);
      } else if (const auto& row = Known::rows[nodes_[at].row]; untried[row.instance]) {
        if (takes(row)) return true;
        untried[row.instance] = false;
      }
    }
    return false;
  }

 private:
  struct Point {
    Place place;
    int row;
  };

  // A box of rows, with the least tier and number among them. Its first half follows it, unless it is a single row.
  struct Node {
    Place low, high;
    Instances instances;
    int tier, row, second;
  };

  using Rank = std::tuple<int, double, int, int>;  // tier, distance, row, node

  static Place place_of(const Problem& problem) {
    std::array<i64, Known::sizes> sizes;
    std::memcpy(sizes.data(), &problem, sizeof sizes);
    Place place;
    for (size_t i = 0; i < sizes.size(); ++i) place[i] = Known::weights[i] * std::log1p(double(sizes[i]));
    return place;
  }

  // No row in the box ranks before this.
  Rank rank(int at, const Place& place) const {
    const Node& node = nodes_[at];
    double distance = 0;
    for (size_t i = 0; i < place.size(); ++i)
      distance += std::abs(place[i] - std::min(std::max(place[i], node.low[i]), node.high[i]));
    return {distance == 0 ? 0 : node.tier, distance, node.row, at};
  }

  int build(Point* first, Point* last) {
    Node node{first->place, first->place, {}, 3, first->row, 0};
    for (const Point* point = first; point != last; ++point) {
      const auto& row = Known::rows[point->row];
      node.instances[row.instance] = true;
      node.tier = std::min(node.tier, 2 * !row.verified + !row.tuned);
      node.row = std::min(node.row, point->row);
      for (size_t i = 0; i < node.low.size(); ++i) {
        node.low[i] = std::min(node.low[i], point->place[i]);
        node.high[i] = std::max(node.high[i], point->place[i]);
      }
    }
    const int at = int(nodes_.size());
    nodes_.push_back(node);
    if (last - first == 1) return at;
    size_t widest = 0;
    for (size_t i = 1; i < node.low.size(); ++i)
      if (node.high[i] - node.low[i] > node.high[widest] - node.low[widest]) widest = i;
    Point* middle = first + (last - first) / 2;
    std::nth_element(first, middle, last, [&](auto& a, auto& b) { return a.place[widest] < b.place[widest]; });
    build(first, middle);
    nodes_[at].second = build(middle, last);
    return at;
  }

  std::vector<Node> nodes_;
};
