// A plan as either back end tells of it: fields for programs, and a line of text for people.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

namespace dwconv3d {

struct LaunchDescription {
  std::string family;
  std::vector<std::string> results;  // of y, dx, dw and db
  std::string details;
  std::map<std::string, double> figures;
  std::vector<std::pair<std::string, double>> counts;  // of a cost model's terms

  std::string text() const;
};

struct PlanDescription {
  std::vector<LaunchDescription> launches;
  // Where the plan falls to a general kernel: why each other family does not serve.
  std::map<std::string, std::string> refusals;
  int64_t workspace_bytes = 0;
  bool pads = false;  // the launches work on a padded copy

  std::string text() const;
  // As dwconv3d/_operators/plans.py reads it.
  std::string json() const;
};

std::vector<std::string> result_names(bool y, bool dx, bool dw, bool db);

}  // namespace dwconv3d
