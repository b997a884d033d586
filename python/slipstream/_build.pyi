"""Facts about the build. CMake writes the module."""

TORCH_VERSION: str
