"""Tells the build back end which PyTorch a wheel requires: the one that it is built against."""

from collections.abc import Mapping
from importlib.metadata import version


class Requirement:
    _is_source = False

    def build_state(self, state: str) -> None:
        self._is_source = state == "sdist"

    def dynamic_metadata(
        self, settings: Mapping[str, str], _project: object
    ) -> dict[str, list[str]]:
        return {
            "dependencies": [settings["any"] if self._is_source else f"torch=={version('torch')}"]
        }

    def dynamic_wheel(self, _settings: object) -> dict[str, bool]:
        return {"dependencies": True}
