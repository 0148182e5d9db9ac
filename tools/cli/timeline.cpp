#include "tools/cli/timeline.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "shape_infer/support/json.h"
#include "shape_infer/support/text.h"
#include "tools/cli/table.h"

namespace preshape::cli {
namespace {

constexpr double kWidth = 880;
constexpr double kMargin = 20;
constexpr double kLeft = 84;
constexpr double kPlotWidth = kWidth - kLeft - 36;
constexpr double kRow = 22;
constexpr double kLetter = 7;

/// Okabe and Ito's palette, which stays distinct for colour-blind readers.
std::string colour(const std::string& phase) {
  static const std::map<std::string, std::string> colours = {
      {"probe", "#d55e00"},     {"capture", "#e69f00"},          {"cache", "#f0e442"},
      {"agreement", "#cc79a7"}, {"connect", "#56b4e9"},          {"prime", "#009e73"},
      {"waiting", "#e1e4e8"},   {"compute", "#0072b2"},          {"forward", "#56b4e9"},
      {"backward", "#0072b2"},  {"weight gradients", "#009e73"}, {"other", "#e69f00"},
      {"optimizer", "#cc79a7"}};
  return colours.contains(phase) ? colours.at(phase) : "#555555";
}

std::string escaped(std::string_view text) {
  std::string xml;
  for (const char letter : printable(text)) {
    xml +=
        letter == '<' || letter == '>' || letter == '&' ? cat("&#", int{letter}, ';') : cat(letter);
  }
  return xml;
}

std::string label(double x, double y, std::string_view text, std::string_view attributes = "") {
  return cat("<text x='", fixed(x, 1), "' y='", fixed(y, 1), "' ", attributes, '>', escaped(text),
             "</text>\n");
}

std::string box(double x, double y, double width, double height, std::string_view fill) {
  return cat("<rect x='", fixed(x, 2), "' y='", fixed(y, 1), "' width='", fixed(width, 2),
             "' height='", fixed(height, 1), "' fill='", fill, "'/>\n");
}

std::string row_svg(const Timeline::Row& row, double y, double scale) {
  std::string svg = label(kLeft - 8, y + 13, cat("rank ", row.rank), "text-anchor='end'");
  for (const auto& [span, name] : row.bars) {
    const double x = kLeft + (span.start * scale);
    const double width = span.seconds * scale;
    svg += box(x, y, width, kRow - 4, colour(span.phase));
    if (width < (kLetter * static_cast<double>(name.size())) + 10) continue;
    const bool dark = span.phase == "compute" || span.phase == "probe" || span.phase == "prime" ||
                      span.phase == "backward" || span.phase == "weight gradients";
    svg += label(x + 5, y + 13, name, dark ? "fill='#ffffff'" : "");
  }
  return svg;
}

/// Ticks at 1, 2 or 5 times a power of ten.
std::string axis(double y, double longest) {
  const double power = std::pow(10, std::floor(std::log10(longest / 8)));
  double tick = power;
  for (const double factor : {2, 5, 10}) {
    if (longest / tick > 8) tick = power * factor;
  }
  std::string svg = box(kLeft, y, kPlotWidth, 1, "#8c959f");
  for (int i = 0; i * tick <= longest; ++i) {
    const double x = kLeft + (i * tick / longest * kPlotWidth);
    const int decimals = std::max(0, static_cast<int>(std::ceil(-std::log10(tick) - 1e-9)));
    svg += box(x, y, 1, 5, "#8c959f");
    svg += label(x, y + 18, fixed(i * tick, decimals) + " s", "text-anchor='middle'");
  }
  return svg;
}

std::string legend(double y, const std::vector<std::string>& phases) {
  std::string svg;
  double x = kLeft;
  for (const std::string& phase : phases) {
    svg += box(x, y - 10, 12, 12, colour(phase)) + label(x + 17, y, phase);
    x += 34 + (kLetter * static_cast<double>(phase.size()));
  }
  return svg;
}

}  // namespace

std::string perfetto_trace(const Timeline& timeline) {
  Json events = Json::array();
  int64_t process = 0;
  for (const Timeline::Panel& panel : timeline.panels) {
    ++process;
    const auto add = [&](const char* kind, const std::string& name, int64_t rank) -> Json& {
      // Perfetto wants thread ids that are not 0 and that no two processes share.
      return events.emplace_back(Json{
          {"ph", kind}, {"name", name}, {"pid", process}, {"tid", (process * 1'000'000) + rank}});
    };
    add("M", "process_name", 0)["args"]["name"] = panel.title;
    for (const Timeline::Row& row : panel.rows) {
      add("M", "thread_name", row.rank)["args"]["name"] = cat("rank ", row.rank);
      for (const auto& [span, name] : row.bars) {
        const int64_t start = std::llround(span.start * 1e6);
        const int64_t end = std::llround((span.start + span.seconds) * 1e6);
        add("X", name, row.rank).update({{"ts", start}, {"dur", end - start}});
      }
    }
  }
  return one_line({{"displayTimeUnit", "ms"}, {"traceEvents", std::move(events)}}) + '\n';
}

std::string svg_timeline(const Timeline& timeline) {
  double longest = 1e-6;
  for (const Timeline::Panel& panel : timeline.panels) longest = std::max(longest, panel.seconds);
  std::string body;
  double y = 8;
  for (const Timeline::Panel& panel : timeline.panels) {
    body += label(kMargin, y + 22,
                  cat(panel.title, ": ", timeline.subject, " in ", duration_text(panel.seconds)),
                  "font-size='14' font-weight='bold'");
    y += 32;
    for (const Timeline::Row& row : panel.rows) {
      body += row_svg(row, y, kPlotWidth / longest);
      y += kRow;
    }
  }
  body += axis(y + 6, longest) + legend(y + 52, timeline.phases);
  const std::string width = fixed(kWidth, 0);
  const std::string height = fixed(y + 68, 0);
  return cat("<svg xmlns='http://www.w3.org/2000/svg' width='", width, "' height='", height,
             "' viewBox='0 0 ", width, ' ', height,
             "' font-family='sans-serif' font-size='12' fill='#1f2328'>\n"
             "<title>",
             escaped(timeline.title), "</title>\n", box(0, 0, kWidth, y + 68, "#ffffff"), body,
             "</svg>\n");
}

}  // namespace preshape::cli
