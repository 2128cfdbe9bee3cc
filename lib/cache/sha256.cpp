#include "lib/cache/sha256.h"

#include <openssl/evp.h>
#include <openssl/sha.h>

#include <array>
#include <memory>

#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

class Hasher {
 public:
  Hasher() { KILN_CHECK(EVP_DigestInit_ex(state_.get(), EVP_sha256(), nullptr) == 1); }

  void add(std::string_view bytes) {
    KILN_CHECK(EVP_DigestUpdate(state_.get(), bytes.data(), bytes.size()) == 1);
  }

  std::string finish() {
    std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
    KILN_CHECK(EVP_DigestFinal_ex(state_.get(), digest.data(), nullptr) == 1);
    return join(digest, "", [](unsigned char byte) { return fmt::format("{:02x}", byte); });
  }

 private:
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> state_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

}  // namespace

std::string sha256(const std::vector<std::string_view>& parts) {
  Hasher hasher;
  for (const std::string_view part : parts) hasher.add(part);
  return hasher.finish();
}

std::string sha256OfFile(const std::string& path) {
  Hasher hasher;
  readInChunks(path, [&](std::string_view chunk) { hasher.add(chunk); });
  return hasher.finish();
}

}  // namespace kiln
