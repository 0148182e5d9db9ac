#include "shape_infer/cache/cache.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <random>

#include "shape_infer/cache/entry.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/text.h"
#include "tests/errors.h"

namespace preshape {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;

CacheKey key_of(int number, const std::string& label = "stage 0") {
  return {label, {{"code", "same"}, {"width", cat(number)}}};
}

class CacheTest : public ::testing::Test {
 protected:
  void TearDown() override {
    ::unsetenv("PRESHAPE_CACHE_MB");
    fs::remove_all(folder);
  }
  fs::path file_of(const CacheKey& key) const { return folder / entry_name(key); }

  fs::path folder = fs::temp_directory_path() / cat("preshape cache ", std::random_device()());
  Cache cache{folder};
};

TEST_F(CacheTest, FindsWhatWasStoredWhateverTheOrderOfParts) {
  EXPECT_FALSE(cache.find(key_of(1)));
  cache.store(key_of(1), "one");
  EXPECT_EQ(cache.reload({"stage 0", {{"width", "1"}, {"code", "same"}}})->get<std::string>(),
            "one");
  EXPECT_FALSE(cache.find(key_of(2)));
  EXPECT_FALSE(cache.find(key_of(1, "stage 1")));
}

TEST_F(CacheTest, TheMemoBelongsToTheProcessAndTheFolder) {
  cache.store(key_of(1), "one");
  fs::remove(file_of(key_of(1)));
  EXPECT_TRUE(Cache(folder).find(key_of(1)));
  EXPECT_FALSE(Cache(folder).reload(key_of(1)));
  EXPECT_FALSE(Cache(folder / "other").find(key_of(1)));
}

TEST_F(CacheTest, FilesArePrivate) {
  cache.store(key_of(1), "one");
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms(0700));
  EXPECT_EQ(fs::status(file_of(key_of(1))).permissions(), fs::perms(0600));
}

TEST_F(CacheTest, EveryTruncationAndAlterationIsAMissAndIsReplaced) {
  cache.store(key_of(1), "one");
  const std::string good = read_file(file_of(key_of(1)), 4096);
  for (size_t i = 0; i < good.size(); ++i) {
    write_file(file_of(key_of(1)), good.substr(0, i));
    EXPECT_FALSE(cache.reload(key_of(1))) << "cut at " << i;
    std::string altered = good;
    ++altered[i];  // One of these makes the version 2.
    write_file(file_of(key_of(1)), altered);
    EXPECT_FALSE(cache.reload(key_of(1))) << "altered at " << i;
  }
  cache.store(key_of(1), "again");
  EXPECT_EQ(cache.reload(key_of(1))->get<std::string>(), "again");
}

TEST_F(CacheTest, AnEntryUnderAnotherNameIsAMiss) {
  cache.store(key_of(1), "one");
  fs::copy(file_of(key_of(1)), file_of(key_of(2)));
  EXPECT_FALSE(cache.find(key_of(2)));
}

TEST_F(CacheTest, NamesThePartsThatDifferFromTheClosestEntry) {
  EXPECT_THAT(cache.changed_parts(key_of(1)), ElementsAre());
  cache.store(key_of(1), "near");
  cache.store({"stage 0", {{"code", "other"}, {"autocast", "on"}}}, "far");
  EXPECT_THAT(cache.changed_parts(key_of(2)), ElementsAre("width"));
}

TEST_F(CacheTest, DropsTheLeastRecentlyUsedAndOldDraftsAboveTheLimit) {
  ::setenv("PRESHAPE_CACHE_MB", "1", 1);
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::hours(9);
  for (int number : {1, 2, 3}) {
    cache.store(key_of(number), std::string(300'000, 'x'));
    fs::last_write_time(file_of(key_of(number)), long_ago + std::chrono::hours(number));
  }
  const fs::path draft = file_of(key_of(9)).string() + ".123.tmp";
  for (const fs::path& path : {draft, folder / "notes.txt"}) {
    write_file(path, "");
    fs::last_write_time(path, long_ago);
  }
  ASSERT_TRUE(cache.reload(key_of(1)));
  cache.store(key_of(4), std::string(300'000, 'x'));
  for (int number : {1, 2, 3, 4}) EXPECT_EQ(fs::exists(file_of(key_of(number))), number != 2);
  EXPECT_FALSE(fs::exists(draft));
  EXPECT_TRUE(fs::exists(folder / "notes.txt"));
}

TEST_F(CacheTest, RefusesAMisspeltLimit) {
  for (const char* text : {"1GB", "0", "-1", "nan"}) {
    ::setenv("PRESHAPE_CACHE_MB", text, 1);
    EXPECT_ERROR(cache_limit_bytes(), "PRESHAPE_CACHE_MB must be a positive number");
  }
}

TEST_F(CacheTest, AnUnusableFolderCostsOneWarningAndKeepsTheMemo) {
  write_file(folder, "a file, not a folder");
  ::testing::internal::CaptureStderr();
  for (int number : {1, 2, 3}) cache.store(key_of(number), number);
  const std::string warnings = ::testing::internal::GetCapturedStderr();
  EXPECT_THAT(warnings, ::testing::HasSubstr("the cache cannot be updated"));
  EXPECT_EQ(std::ranges::count(warnings, '\n'), 1);
  EXPECT_EQ(cache.find(key_of(2))->get<int64_t>(), 2);
}

struct Tally {
  std::atomic<int> hits;
  std::atomic<int> wrong;
};

/// Each key has one right value. A doomed process is killed inside write(2), part of the way
/// through an entry, by the limit on file sizes.
[[noreturn]] void read_and_write(const Cache& cache, unsigned seed, bool doomed, Tally& tally) {
  const auto value_of = [](int number) {
    return std::string(20'000 + number, static_cast<char>('a' + number));
  };
  std::mt19937 random(seed);
  for (int turn = 0; turn < 40; ++turn) {
    const int number = static_cast<int>(random() % 8);
    if (const auto found = cache.reload(key_of(number))) {
      ++(found->get<std::string>() == value_of(number) ? tally.hits : tally.wrong);
    }
    if (doomed && turn == 20) {
      std::signal(SIGXFSZ, [](int) { std::raise(SIGKILL); });
      const rlim_t bytes = 1 + (random() % 20'000);
      const rlimit limit{bytes, bytes};
      ::setrlimit(RLIMIT_FSIZE, &limit);
    }
    cache.store(key_of(number), value_of(number));
  }
  ::_exit(0);
}

TEST_F(CacheTest, ThirtyTwoProcessesShareAFolderWhileSomeAreKilledMidWrite) {
  void* shared =
      ::mmap(nullptr, sizeof(Tally), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  Tally& tally = *new (shared) Tally();
  std::vector<pid_t> children;
  for (unsigned i = 0; i < 32; ++i) {
    children.push_back(::fork());
    ASSERT_GE(children.back(), 0);
    if (children.back() == 0) read_and_write(cache, i, i % 4 == 0, tally);
  }
  for (size_t i = 0; i < children.size(); ++i) {
    int status = -1;
    ::waitpid(children[i], &status, 0);
    EXPECT_EQ(status, i % 4 == 0 ? SIGKILL : 0);
  }
  EXPECT_EQ(tally.wrong, 0);
  EXPECT_GT(tally.hits, 300);
  const std::vector<CacheFile> files = cache_files(folder);
  EXPECT_EQ(std::ranges::count(files, true, &CacheFile::draft), 8);
  for (const CacheFile& file : files) EXPECT_NE(read_entry(file.path).has_value(), file.draft);
  ::munmap(shared, sizeof(Tally));
}

}  // namespace
}  // namespace preshape
