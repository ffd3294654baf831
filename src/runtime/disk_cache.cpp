// An entry is the key, the symbol and the log, each ended by a zero byte; then the cubin; then a checksum of all that.
#include "runtime/disk_cache.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <random>
#include <sstream>

#include "common/fail.h"
#include "runtime/environment.h"
#include "samebits/runtime.h"

namespace samebits::runtime::disk_cache {
namespace {

namespace fs = std::filesystem;

constexpr int hash_digits = 16;

std::string hash(std::string_view bytes) {
  return concat(std::hex, std::setfill('0'), std::setw(hash_digits), std::hash<std::string_view>{}(bytes));
}

fs::path entry_path(const fs::path& folder, const std::string& key) { return folder / (hash(key) + ".kernel"); }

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

}  // namespace

std::optional<Binary> load(const std::string& key) {
  const fs::path folder = cache_folder();
  if (folder.empty()) return std::nullopt;
  std::ostringstream entry;
  entry << std::ifstream(entry_path(folder, key), std::ios::binary).rdbuf();
  return parse(key, entry.view());
}

void store(const std::string& key, const Binary& binary) {
  const fs::path folder = cache_folder();
  if (folder.empty()) return;
  std::error_code ignored;
  fs::create_directories(folder, ignored);

  // The name is random because containers that share a folder may share a process id.
  const fs::path path = entry_path(folder, key);
  const fs::path draft = concat(path.string(), '.', std::random_device{}(), ".tmp");
  std::ofstream file(draft, std::ios::binary);
  file << serialize(key, binary);
  file.close();
  if (file) fs::rename(draft, path, ignored);
  fs::remove(draft, ignored);
}

}  // namespace samebits::runtime::disk_cache

std::string samebits::cache_folder() {
  using runtime::environment;
  if (std::string chosen = environment("SAMEBITS_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const std::string caches = environment("XDG_CACHE_HOME"); !caches.empty()) return caches + "/samebits";
  if (const std::string home = environment("HOME"); !home.empty()) return home + "/.cache/samebits";
  return {};
}
