"""Text files open with the same text, whichever program saved them."""

import random

import pytest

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
        text = "".join(parts)
        mark, end = "\ufeff" * ("16" in encoding), generator.choice(["", "\x1a"])
        assert decode((mark + text + end).encode(encoding)) == text


def test_a_comment_in_another_encoding_does_not_stop_a_file_from_opening():
    assert decode("seed: 1  # 、\n".encode("shift_jis")) == "seed: 1  # \ufffdA\n"
