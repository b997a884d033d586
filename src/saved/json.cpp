#include "saved/json.h"

#include <algorithm>
#include <charconv>

#include "saved/errors.h"

namespace slipstream::saved {

class JsonParser {
 public:
  explicit JsonParser(std::string_view text) : rest_(text) {}

  Json whole() {
    Json json = value(0);
    skip_spaces();
    insist(rest_.empty(), "its JSON goes on after its end");
    return json;
  }

 private:
  void skip_spaces() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  bool take(std::string_view word) {
    skip_spaces();
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  void expect(std::string_view word) { insist(take(word), "its JSON lacks a '", word, "'"); }

  char next() {
    insist(!rest_.empty(), "its JSON ends within a string");
    const char first = rest_.front();
    rest_.remove_prefix(1);
    return first;
  }

  Json value(int depth) {
    insist(depth < Json::kMaxDepth, "its JSON is nested more than ", Json::kMaxDepth, " deep");
    Json json;
    if (take("\"")) {
      json.content_ = string();
    } else if (take("[")) {
      auto& items = json.content_.emplace<Json::Array>();
      sequence("]", [&] { items.push_back(value(depth + 1)); });
    } else if (take("{")) {
      auto& members = json.content_.emplace<Json::Object>();
      sequence("}", [&] {
        expect("\"");
        std::string key = string();
        expect(":");
        members.emplace_back(std::move(key), value(depth + 1));
      });
    } else if (take("true")) {
      json.content_ = true;
    } else if (take("false")) {
      json.content_ = false;
    } else if (!take("null")) {
      number(json);
    }
    return json;
  }

  template <class ReadItem>
  void sequence(std::string_view end, const ReadItem& read_item) {
    if (take(end)) return;
    do {
      read_item();
    } while (take(","));
    expect(end);
  }

  template <class T, class... Base>
  T convert(std::size_t length, Base... base) {
    T number{};
    const char* first = rest_.data();  // NOLINT(bugprone-suspicious-stringview-data-usage)
    const auto [end, error] =
        std::from_chars(first, first + std::min(length, rest_.size()), number, base...);
    insist(error == std::errc() && end == first + length, "its JSON has a malformed number");
    rest_.remove_prefix(length);
    return number;
  }

  void number(Json& json) {
    const std::string_view digits = rest_.substr(0, rest_.find_first_not_of("+-.0123456789Ee"));
    if (digits.find_first_of(".Ee") == std::string_view::npos) {
      json.content_ = convert<std::int64_t>(digits.size());
    } else {
      json.content_ = convert<double>(digits.size());
    }
  }

  // A writer need escape only control characters in this way.
  char coded_character() {
    const auto code = convert<unsigned>(4, 16);
    insist(code < 0x80, "its JSON escapes a character that is not ASCII");
    return static_cast<char>(code);
  }

  std::string string() {
    constexpr std::string_view kEscapes = "\"\\/bfnrt";
    constexpr std::string_view kEscaped = "\"\\/\b\f\n\r\t";
    std::string text;
    for (char each = next(); each != '"'; each = next()) {
      if (each == '\\') {
        const char escape = next();
        const std::size_t found = kEscapes.find(escape);
        insist(escape == 'u' || found != std::string_view::npos, "its JSON has an unknown escape");
        each = escape == 'u' ? coded_character() : kEscaped[found];
      }
      text += each;
    }
    return text;
  }

  std::string_view rest_;
};

Json Json::parse(std::string_view text) { return JsonParser(text).whole(); }

void Json::mistyped(const char* wanted) { refuse("it has something else in place of ", wanted); }

std::int64_t Json::integer(std::int64_t least, std::int64_t most) const {
  const std::int64_t found = get<std::int64_t>("an integer");
  insist(found >= least && found <= most, "it has ", found, " in place of a number from ", least,
         " to ", most);
  return found;
}

const Json* Json::find(std::string_view key) const {
  const auto* all = as<Object>();
  if (all == nullptr) return nullptr;
  const auto found = std::ranges::find(*all, key, &Object::value_type::first);
  return found != all->end() ? &found->second : nullptr;
}

const Json& Json::operator[](std::string_view key) const {
  const Json* found = find(key);
  if (found == nullptr) refuse("it lacks a member \"", key, "\"");
  return *found;
}

}  // namespace slipstream::saved
