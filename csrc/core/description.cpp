#include "core/description.h"

#include <functional>
#include <iomanip>

#include "core/error.h"

namespace dwconv3d {
namespace {

template <typename Items, typename Write>
std::string join(const Items& items, const char* separator, const Write& write) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : separator) + write(item);
  return text;
}

std::string in_quotes(const std::string& text) { return concat(std::quoted(text)); }

}  // namespace

std::string LaunchDescription::text() const {
  return concat(family, ' ', join(results, ",", std::identity{}), ' ', details);
}

std::string PlanDescription::text() const {
  if (launches.empty()) return "nothing";
  return concat(pads ? "a padded copy, then " : "",
                join(launches, " + ", [](const auto& launch) { return launch.text(); }));
}

std::string PlanDescription::json() const {
  const auto figure = [](const auto& pair) {
    return concat(in_quotes(pair.first), ": ", std::setprecision(17), pair.second);
  };
  const auto launch = [&](const LaunchDescription& each) {
    return concat(R"({"family": )", in_quotes(each.family), R"(, "results": [)",
                  join(each.results, ", ", in_quotes), R"(], "text": )", in_quotes(each.text()),
                  R"(, "figures": {)", join(each.figures, ", ", figure), R"(}, "counts": {)",
                  join(each.counts, ", ", figure), "}}");
  };
  const auto refusal = [](const auto& pair) {
    return concat(in_quotes(pair.first), ": ", in_quotes(pair.second));
  };
  return concat(R"({"launches": [)", join(launches, ", ", launch), R"(], "refusals": {)",
                join(refusals, ", ", refusal), R"(}, "workspace_bytes": )", workspace_bytes,
                R"(, "pads": )", pads ? "true" : "false", "}");
}

std::vector<std::string> result_names(bool y, bool dx, bool dw, bool db) {
  std::vector<std::string> names;
  for (const auto& [has, name] : {std::pair{y, "y"}, {dx, "dx"}, {dw, "dw"}, {db, "db"}}) {
    if (has) names.emplace_back(name);
  }
  return names;
}

}  // namespace dwconv3d
