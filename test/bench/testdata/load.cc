// Work for a compiler: one kind of map for each of REPEATS.
#include <map>
#include <string>

template <int N>
int count(const std::string &word) {
  enum class Times : int {};
  static std::map<std::string, Times> seen;
  if constexpr (N > 1) count<N - 1>(word);
  return static_cast<int>(seen[word]);
}

template int count<REPEATS>(const std::string &);
