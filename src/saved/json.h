// JSON from a file that is not trusted. Whatever is not as expected throws BadFile.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace slipstream::saved {

class Json {
 public:
  using Array = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;

  static constexpr int kMaxDepth = 100;

  static Json parse(std::string_view text);

  template <class T>
  [[nodiscard]] const T* as() const {
    return std::get_if<T>(&content_);
  }
  [[nodiscard]] bool is_null() const { return as<std::monostate>() != nullptr; }
  [[nodiscard]] bool truth() const { return get<bool>("true or false"); }
  [[nodiscard]] const std::string& text() const { return get<std::string>("a string"); }
  [[nodiscard]] const Array& items() const { return get<Array>("an array"); }
  [[nodiscard]] const Object& members() const { return get<Object>("an object"); }
  [[nodiscard]] std::int64_t integer(std::int64_t least = INT64_MIN,
                                     std::int64_t most = INT64_MAX) const;
  // A position among so many.
  [[nodiscard]] std::int32_t index(std::size_t count) const {
    return static_cast<std::int32_t>(integer(0, static_cast<std::int64_t>(count) - 1));
  }

  // Null unless it is an object with that member.
  [[nodiscard]] const Json* find(std::string_view key) const;
  const Json& operator[](std::string_view key) const;

 private:
  friend class JsonParser;

  template <class T>
  const T& get(const char* wanted) const {
    if (const T* found = as<T>()) return *found;
    mistyped(wanted);
  }
  [[noreturn]] static void mistyped(const char* wanted);

  std::variant<std::monostate, bool, std::int64_t, double, std::string, Array, Object> content_;
};

}  // namespace slipstream::saved
