#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace preshape {

/// A zip file as PyTorch writes it, or zipped again. Opening reads only the list of members, which
/// are named without the folders above them: "models/model.json". Every failure throws Error,
/// naming the file. One thread at a time may use it.
class Archive {
 public:
  struct Member {
    uint64_t size = 0;
    /// Where its entry is in the zip's directory.
    uint64_t offset = 0;
    uint64_t number = 0;
  };
  using Members = std::map<std::string, Member, std::less<>>;

  explicit Archive(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  const Members& members() const { return members_; }
  /// Null if there is no such member.
  const Member* find(std::string_view name) const;

  /// Fills `bytes`, which must have the member's size, and checks the member's checksum.
  void read(std::string_view name, std::span<char> bytes) const;
  /// The whole member, which may be at most `limit` bytes long.
  std::string read(std::string_view name, uint64_t limit) const;

 private:
  [[noreturn]] void fail(std::string_view cause) const;
  const Member& at(std::string_view name) const;

  std::filesystem::path path_;
  std::unique_ptr<FILE, int (*)(FILE*)> file_;
  std::unique_ptr<void, int (*)(void*)> zip_;
  Members members_;
};

}  // namespace preshape
