// An entry is the key, the symbol and the log, each ended by a zero byte; then the cubin; then a checksum of all that.
#include "runtime/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <iomanip>
#include <random>

#include "runtime/environment.h"
#include "samebits/runtime.h"
#include "samebits/text.h"

namespace samebits::runtime::disk_cache {
namespace {

namespace fs = std::filesystem;

constexpr int hash_digits = 16;

std::string hash(std::string_view bytes) {
  return concat(std::hex, std::setfill('0'), std::setw(hash_digits), std::hash<std::string_view>{}(bytes));
}

std::string serialize(const std::string& key, const Binary& binary) {
  const std::string body = concat(key, '\0', binary.symbol, '\0', binary.compiled.log, '\0', binary.compiled.cubin);
  return body + hash(body);
}

std::optional<Binary> parse(const std::string& key, std::string_view entry) {
  if (entry.size() < hash_digits) return std::nullopt;
  std::string_view body = entry.substr(0, entry.size() - hash_digits);
  if (!entry.ends_with(hash(body))) return std::nullopt;

  const auto next_text = [&] {
    const std::string text(body.substr(0, body.find('\0')));
    body.remove_prefix(std::min(body.size(), text.size() + 1));
    return text;
  };
  if (next_text() != key) return std::nullopt;
  Binary binary;
  binary.symbol = next_text();
  binary.compiled.log = next_text();
  binary.compiled.cubin = body;
  binary.compiled.cached = true;
  return binary;
}

/// Every folder that this makes is private, whatever the umask, because entries are code that will run.
void make_folders(const fs::path& folder) {
  fs::path made;
  for (const fs::path& part : folder) mkdir((made /= part).c_str(), S_IRWXU);
}

/// In a folder that anyone can write to, another user's entry may hold any code.
bool is_trusted(const struct stat& folder, const struct stat& entry) {
  return (folder.st_mode & S_IWOTH) == 0 || entry.st_uid == geteuid() || entry.st_uid == 0;
}

std::optional<Binary> read_entry(const std::string& key, const char* extension) {
  const fs::path folder = cache_folder();
  struct stat folder_status{};
  if (stat(folder.c_str(), &folder_status) != 0) return std::nullopt;
  const int file = open((folder / (hash(key) + extension)).c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return std::nullopt;

  std::string entry;
  if (struct stat status{}; fstat(file, &status) == 0 && is_trusted(folder_status, status)) {
    entry.resize(status.st_size);
    if (read(file, entry.data(), entry.size()) != status.st_size) entry.clear();
  }
  close(file);
  return parse(key, entry);
}

void write_entry(const std::string& key, const char* extension, const Binary& binary) {
  const fs::path folder = cache_folder();
  make_folders(folder);
  struct stat folder_status{};
  if (stat(folder.c_str(), &folder_status) != 0) return;

  // The name is random because containers that share a folder may share a process id.
  const fs::path path = folder / (hash(key) + extension);
  const fs::path draft = concat(path.string(), '.', std::random_device{}(), ".tmp");
  // Those who may read the folder may read the entry, and only its owner may change it.
  const mode_t mode = S_IRUSR | S_IWUSR | (folder_status.st_mode & (S_IRGRP | S_IROTH));
  const int file = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (file < 0) return;

  const std::string entry = serialize(key, binary);
  const bool whole = write(file, entry.data(), entry.size()) == std::ssize(entry);
  std::error_code ignored;
  if (close(file) == 0 && whole) fs::rename(draft, path, ignored);
  fs::remove(draft, ignored);
}

}  // namespace

std::optional<Binary> load(const std::string& key) { return read_entry(key, ".kernel"); }
void store(const std::string& key, const Binary& binary) { write_entry(key, ".kernel", binary); }

bool has_pass(const std::string& key) { return read_entry(key, ".passed").has_value(); }
void store_pass(const std::string& key) { write_entry(key, ".passed", {}); }

}  // namespace samebits::runtime::disk_cache

std::string samebits::cache_folder() {
  using runtime::environment;
  if (std::string chosen = environment("SAMEBITS_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const std::string caches = environment("XDG_CACHE_HOME"); !caches.empty()) return caches + "/samebits";
  if (const std::string home = environment("HOME"); !home.empty()) return home + "/.cache/samebits";
  return {};
}
