"""Each folder of src/ includes only the layers that src/CMakeLists.txt gives it."""

import re

import pytest

from manual import ROOT

SOURCES = ROOT / "src"
LISTING = (SOURCES / "CMakeLists.txt").read_text()
ROWS = re.findall(r"^(?:layer|add_subdirectory)\((\w+)(.*)\)$", LISTING, re.MULTILINE)
USES = {name: set(used.split()) for name, used in ROWS}
ORDER = list(USES)


def lines_of(layer, pattern):
    """Each match in the layer's files, with where it is."""
    for file in sorted((SOURCES / layer).rglob("*")):
        if file.suffix in (".c", ".cpp", ".h"):
            for found in re.findall(pattern, file.read_text(), re.MULTILINE):
                yield found, str(file.relative_to(ROOT))


def test_each_folder_is_a_layer_that_uses_only_earlier_ones():
    assert sorted(ORDER) == sorted(each.name for each in SOURCES.iterdir() if each.is_dir())
    for position, layer in enumerate(ORDER):
        assert USES[layer] <= set(ORDER[:position])


@pytest.mark.parametrize("layer", ORDER)
def test_it_includes_just_the_layers_that_it_lists(layer):
    included = dict(lines_of(layer, r'^#include "([^/"]+)'))
    included.pop(layer)
    assert {name: file for name, file in included.items() if name not in USES[layer]} == {}
    assert USES[layer] == set(included)


@pytest.mark.parametrize("layer", ORDER[: ORDER.index("cpython")])
def test_it_knows_no_python(layer):
    assert not list(lines_of(layer, r"^#include <.*(?:[Pp]ython|pybind).*|\bPyObject\b"))


@pytest.mark.parametrize("layer", [each for each in ORDER if each != "ops"])
def test_only_the_table_names_operators(layer):
    assert not list(lines_of(layer, r'"aten::.*'))
