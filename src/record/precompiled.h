// The headers that nearly every file of the recorder includes. The build precompiles them.
#pragma once

#include <Python.h>

#include <algorithm>
#include <coroutine>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>
