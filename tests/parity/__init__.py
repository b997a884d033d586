"""Programs that must behave the same compiled as in eager. `kit` says how to write one."""
