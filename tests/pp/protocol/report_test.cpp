#include <random>

#include "pp/protocol/report/record.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/text.h"
#include "tests/errors.h"

namespace preshape {
namespace {

class ReportTest : public ::testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(folder); }

  std::filesystem::path folder =
      std::filesystem::temp_directory_path() / cat("preshape-report-", std::random_device()());
};

TEST_F(ReportTest, RecordsComeBackByRankAndThenAsWritten) {
  EXPECT_TRUE(read_reports(folder).empty());
  const StepRecord full{10,
                        1,
                        false,
                        StepMode::kShadow,
                        CacheOutcome::kHit,
                        1.8e9 + 1e-6,
                        0.5,
                        0.25,
                        2,
                        18,
                        1,
                        {{"probe", 1.8e9, 0.125}},
                        ShadowRecord{true, 0.5, "it varies"},
                        {{3, BoundaryState::kLearnt, 4, 2, 1}}};
  for (const StepRecord& record : {full, StepRecord{2, 1}, StepRecord{2, 2}}) {
    append_report(folder, record);
  }
  const std::vector<StepRecord> records = read_reports(folder);
  ASSERT_EQ(records.size(), 3);
  EXPECT_EQ(records[1].step, 2);
  EXPECT_EQ(record_text(records[2]), record_text(full));
}

TEST_F(ReportTest, SkipsAnUnfinishedLineAndRefusesANewerOne) {
  append_report(folder, {});
  write_file(folder / "rank1.jsonl", R"({"version":1,"ra)");
  EXPECT_EQ(read_reports(folder).size(), 1);
  write_file(folder / "rank1.jsonl", "{\"version\":2}\n");
  EXPECT_ERROR(read_reports(folder), "rank1.jsonl is not a report: the record has version 2");
}

}  // namespace
}  // namespace preshape
