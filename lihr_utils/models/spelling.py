"""A task's words in a pretrained model's tokens.

Tasks transform rows of words, which is fast and needs no tokenizer. Each word is tokenised once,
and a row's tokens are those of its words, joined.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

ABSENT = -1
_ANCHOR = "a"
_ROWS_COMPARED = 64


def spell(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """Tokenise each text as it is after a space: at a text's start, some tokenizers differ."""
    given = [_ANCHOR, *(f"{_ANCHOR} {text}" for text in texts)]
    anchor, *joined = tokenizer(given, add_special_tokens=False)["input_ids"]
    return [ids[len(anchor) :] for ids in joined]


def opening(tokenizer: Any) -> list[int]:
    """Return the token with which the tokenizer starts a text, if it has one."""
    return [
        token for token in tokenizer(_ANCHOR)["input_ids"][:1] if token == tokenizer.bos_token_id
    ]


def spell_answers(tokenizer: Any, answers: Sequence[str]) -> list[list[int]]:
    """Where one answer begins another, as 1 does 12, all get an end: a match is then exact."""
    spelt = spell(tokenizer, answers)
    if not any(b[: len(a)] == a for a, b in pairwise(sorted(spelt))):
        return spelt
    end = tokenizer.eos_token_id
    return [[*ids, *(spell(tokenizer, ["."])[0] if end is None else [end])] for ids in spelt]


def as_table(spelt: Sequence[Sequence[int]], fill: int = ABSENT) -> Tensor:
    longest = max(map(len, spelt))
    return torch.tensor([[*ids, *[fill] * (longest - len(ids))] for ids in spelt])


def aligned_words(
    tokenizer: Any, words: Sequence[str], padding: int | None, rows: Tensor, partners: Tensor
) -> list[str]:
    """Return the words in a form in which each row and its partner align token by token.

    That is as they are, or else with their digits apart: GPT-2 has one token for 100 and two
    for 093, but three for either with spaces.
    """
    for form in (list(words), [re.sub(r"(?<=\d)(?=\d)", " ", word) for word in words]):
        spelt = spell(tokenizer, form)
        lengths = torch.tensor(list(map(len, spelt)))
        if not (uneven := lengths[rows] != lengths[partners]).any():
            _check_faithful(tokenizer, form, spelt, padding, rows)
            return form
    one, other = int(rows[uneven][0]), int(partners[uneven][0])
    raise ValueError(
        f"x and gx do not align under this tokenizer: the transform replaces {words[one]!r}, "
        f"which is {lengths[one]} token(s), by {words[other]!r}, which is {lengths[other]}. "
        "Choose words of equally many tokens, such as numbers of a fixed width."
    )


def _check_faithful(
    tokenizer: Any, words: list[str], spelt: list[list[int]], padding: int | None, rows: Tensor
) -> None:
    seen: dict[tuple[int, ...], str] = {}
    for index, (word, ids) in enumerate(zip(words, spelt, strict=True)):
        if index == padding:
            continue
        if not ids or tokenizer.unk_token_id in ids:
            raise ValueError(f"This tokenizer has no tokens for the word {word!r}.")
        if (twin := seen.setdefault(tuple(ids), word)) != word:
            raise ValueError(f"This tokenizer cannot tell the word {word!r} from {twin!r}.")
    for padded in rows[:: max(1, len(rows) // _ROWS_COMPARED)].tolist():
        row = [index for index in padded if index != padding]
        text = " ".join(words[index] for index in row)
        if spell(tokenizer, [text])[0] != [token for index in row for token in spelt[index]]:
            raise ValueError(
                f"This tokenizer joins words across spaces in {text!r}, so x and gx cannot be "
                "aligned token by token."
            )
