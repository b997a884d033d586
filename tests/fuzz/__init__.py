"""A seeded differential fuzzer: random programs, compiled and in eager. See `__main__.py`."""
