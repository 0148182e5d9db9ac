#include "shape_infer/pt2/archive.h"

#include <unzip.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <set>
#include <system_error>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

constexpr uint64_t kMaxMembers = 1000000;
/// JSON deflates about 50 times; a member that claims far more is refused before it is allocated.
constexpr uint64_t kMaxExpansion = 1000;
/// Room after a text, so that simdjson can parse it in place.
constexpr size_t kPadding = 64;

/// Lets minizip read a file that the archive opened and will close.
unzFile open_zip(FILE* file) {
  zlib_filefunc64_def functions;
  fill_fopen64_filefunc(&functions);
  functions.zopen64_file = [](void*, const void* stream, int) { return const_cast<void*>(stream); };
  functions.zclose_file = [](void*, void*) { return 0; };
  return unzOpen2_64(file, &functions);
}

/// The folders that hold a file which PyTorch puts at the top of each archive, the shallowest only.
std::set<std::string> tops_of(const Archive::Members& members) {
  std::map<ptrdiff_t, std::set<std::string>> by_depth;
  for (const auto& [name, member] : members) {
    const size_t start = name.rfind('/') + 1;
    const std::string_view last = std::string_view(name).substr(start);
    if (last != "archive_format" && last != "data.pkl") continue;
    by_depth[std::ranges::count(name, '/')].insert(name.substr(0, start));
  }
  return by_depth.empty() ? std::set<std::string>() : by_depth.begin()->second;
}

}  // namespace

Archive::Archive(const std::filesystem::path& path)
    : path_(path), file_(nullptr, std::fclose), zip_(nullptr, unzClose) {
  std::error_code code;
  if (std::filesystem::is_directory(path, code)) fail("it is a folder, not a .pt2 file");
  if (std::filesystem::is_other(path, code)) fail("it is not a regular file");
  file_.reset(std::fopen(path.c_str(), "rbe"));
  if (!file_) fail(std::generic_category().message(errno));
  std::array<char, 2> magic{};
  if (std::fread(magic.data(), 1, magic.size(), file_.get()) == 0) fail("the file is empty");
  if (magic != std::array{'P', 'K'}) fail("it is not a .pt2 archive; torch.export.save writes one");
  zip_.reset(open_zip(file_.get()));
  if (!zip_) fail("the archive is truncated or damaged");

  unz_global_info64 whole;
  unzGetGlobalInfo64(zip_.get(), &whole);
  if (whole.number_entry > kMaxMembers) fail(cat("the limit is ", kMaxMembers, " members"));
  Members all;
  for (uint64_t i = 0; i < whole.number_entry; ++i) {
    unz_file_info64 info;
    unz64_file_pos position;
    std::array<char, 1024> name{};
    if ((i == 0 ? unzGoToFirstFile(zip_.get()) : unzGoToNextFile(zip_.get())) != UNZ_OK ||
        unzGetCurrentFileInfo64(zip_.get(), &info, name.data(), name.size() - 1, nullptr, 0,
                                nullptr, 0) != UNZ_OK ||
        unzGetFilePos64(zip_.get(), &position) != UNZ_OK) {
      fail("the archive is truncated or damaged");
    }
    std::string full = name.data();
    std::ranges::replace(full, '\\', '/');
    if ((info.flag & 1U) != 0) fail("the archive is encrypted; zip it again with no password");
    if (info.compression_method != 0 && info.compression_method != Z_DEFLATED) {
      fail(cat(printable(full), " is compressed with zip method ", info.compression_method,
               "; zip it again with Deflate or with no compression"));
    }
    all.emplace(std::move(full), Member{info.uncompressed_size, position.pos_in_zip_directory, i});
  }

  const std::set<std::string> tops = tops_of(all);
  if (tops.size() > 1) fail("it holds several archives; save each in its own file");
  for (const auto& [name, member] : all) {
    if (tops.empty() && name.ends_with(".pt2")) {
      fail(cat("it is a zip file around ", printable(name), "; unpack that first"));
    }
    const std::string top = tops.empty() ? name.substr(0, name.find('/') + 1) : *tops.begin();
    if (name.starts_with(top)) members_.emplace(name.substr(top.size()), member);
  }
}

void Archive::fail(std::string_view cause) const {
  throw Error(cat("cannot read ", printable(path_.string()), ": ", cause));
}

const Archive::Member* Archive::find(std::string_view name) const {
  const auto found = members_.find(name);
  return found == members_.end() ? nullptr : &found->second;
}

const Archive::Member& Archive::at(std::string_view name) const {
  const Member* member = find(name);
  if (member == nullptr) fail(cat("the archive has no ", printable(name)));
  return *member;
}

void Archive::read(std::string_view name, std::span<char> bytes) const {
  const Member& member = at(name);
  const unz64_file_pos position{member.offset, member.number};
  unz_file_info64 info;
  void* const zip = zip_.get();
  bool good = member.size == bytes.size() && unzGoToFilePos64(zip, &position) == UNZ_OK &&
              unzGetCurrentFileInfo64(zip, &info, nullptr, 0, nullptr, 0, nullptr, 0) == UNZ_OK &&
              unzOpenCurrentFile(zip) == UNZ_OK;
  if (good && info.compression_method == 0) {
    // minizip copies a stored member one byte at a time.
    const auto start = static_cast<off_t>(unzGetCurrentFileZStreamPos64(zip));
    good = bytes.empty() ||
           (fseeko(file_.get(), start, SEEK_SET) == 0 &&
            std::fread(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size() &&
            crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()) == info.crc);
  } else {
    while (good && !bytes.empty()) {
      const int count =
          unzReadCurrentFile(zip, bytes.data(), std::min<size_t>(bytes.size(), 1U << 30U));
      good = count > 0;
      if (good) bytes = bytes.subspan(count);
    }
  }
  if (unzCloseCurrentFile(zip) != UNZ_OK || !good) fail(cat(printable(name), " is damaged"));
}

std::string Archive::read(std::string_view name, uint64_t limit) const {
  const uint64_t size = at(name).size;
  if (size > limit) fail(cat(printable(name), " is larger than the limit of ", limit, " bytes"));
  std::error_code ignored;
  if (size / kMaxExpansion > std::filesystem::file_size(path_, ignored)) {
    fail(cat(printable(name), " is damaged"));
  }
  std::string bytes;
  bytes.reserve(size + kPadding);
  bytes.resize(size);
  read(name, bytes);
  return bytes;
}

}  // namespace preshape
