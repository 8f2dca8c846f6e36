"""The example of a delta in docs/reference/format/codecs.md is right.

The native tests apply the same bytes.
"""

import re
from pathlib import Path

import pytest

from tests.support.reference_codecs import apply_delta

PAGE = (Path(__file__).parents[2] / "docs/reference/format/codecs.md").read_text()
EXAMPLE = PAGE.partition("### An example")[2].partition("\n## ")[0]
STORED = bytes.fromhex(" ".join(re.findall(r"^((?:[0-9A-F]{2} )+)", EXAMPLE, re.MULTILINE)))
PREVIOUS, RAW = (
    b"".join(int(element, 16).to_bytes(2, "little") for element in elements.split())
    for elements in re.findall(r"`([0-9A-F ]{19})`", EXAMPLE)
)


def test_the_reference_decoder_applies_the_example():
    assert apply_delta(STORED, PREVIOUS) == RAW


def test_the_reference_decoder_rejects_the_example_cut_short():
    for size in range(1, len(STORED)):
        with pytest.raises(ValueError, match="cut short"):
            apply_delta(STORED[:size], PREVIOUS)
