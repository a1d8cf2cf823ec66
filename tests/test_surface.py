"""Whatever is public stays as it is. The command line's and the viewer's part is in `tools/test_surface.py`."""

from pathlib import Path

from tests.surface import surface


def test_the_public_surface_is_the_promised_one():
    promised, found = Path(__file__).with_name("surface.txt").read_text().splitlines(), list(surface())
    assert [line for line in promised if line not in found] == [], "users' programs rely on these"
    assert [line for line in found if line not in promised] == [], "make these private, or promise them"
