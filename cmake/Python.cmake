# Finds the interpreter and its headers. Slipstream reads the interpreter's private structures and
# relies on the GIL, so it refuses any that it does not know.

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c [[
import platform, sys, sysconfig
threading = "free-threaded " if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
print(f"{threading}{platform.python_implementation()} {sys.version_info[0]}.{sys.version_info[1]}")
]]
  OUTPUT_VARIABLE interpreter
  OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT interpreter MATCHES "^CPython 3\\.(11|12|13|14)$")
  message(FATAL_ERROR "Slipstream needs CPython 3.11, 3.12, 3.13 or 3.14, built with the GIL. "
                      "${Python_EXECUTABLE} is ${interpreter}.")
endif()
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
