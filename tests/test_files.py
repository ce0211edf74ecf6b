"""Text files open with the same text, whichever program saved them."""

import random

import pytest
import yaml

from unity_rl.files import decode

LINES = ["max_steps: 5000\n", "0.5;-1,25\r\n", "left\tright\n", "# coding: latin-1\n", "# ", "a"]
WESTERN = "éèüßñ°µ×–“”€\xa0½…"
OTHERS = "日本語Привет🎮Ωı한→≤"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be", "cp1252"])
def test_random_text_comes_back_as_it_was_written(encoding):
    generator = random.Random(0)
    letters = WESTERN if encoding == "cp1252" else WESTERN + OTHERS
    for _ in range(200):
        parts = generator.choices(LINES, k=generator.choice([0, 1, 3, 300]))
        for letter in generator.choices(letters, k=generator.choice([0, 1, 2, 9])):
            parts.insert(generator.randint(0, len(parts)), letter + " ")
        text = "".join(parts) or "\n" * ("16" in encoding)  # a lone mark is not taken for one
        mark, end = "\ufeff" * ("16" in encoding), generator.choice(["", "\x1a"])
        assert decode((mark + text + end).encode(encoding)) == text


@pytest.mark.parametrize("byte", [0x81, 0x8D, 0x8F, 0x90, 0x9D])  # those that cp1252 lacks
def test_a_comment_in_another_encoding_does_not_stop_a_file_from_opening(byte):
    comment = bytes([byte, *range(0xA0, 0x100)])
    assert yaml.safe_load(decode(b"seed: 1  # " + comment + b"\nenv: a\n")) == {
        "seed": 1,
        "env": "a",
    }
