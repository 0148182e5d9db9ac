#pragma once

#include <string>
#include <vector>

#include "pp/protocol/report/record.h"

namespace preshape::cli {

/// What each rank does during a step, in one or more panels with a common time axis.
struct Timeline {
  /// The span's phase gives its colour. A bar covers the bars before it.
  struct Bar {
    Span span;
    std::string name;
  };
  struct Row {
    int64_t rank = 0;
    std::vector<Bar> bars;
  };
  struct Panel {
    std::string title;
    double seconds = 0;
    std::vector<Row> rows;
  };

  std::string title;
  /// What a panel shows, such as "first step".
  std::string subject;
  /// For the legend.
  std::vector<std::string> phases;
  std::vector<Panel> panels;
};

/// In the Trace Event format, which Perfetto opens: a process for each panel, and a thread for each
/// rank.
std::string perfetto_trace(const Timeline& timeline);

std::string svg_timeline(const Timeline& timeline);

}  // namespace preshape::cli
