"""EmoHeVRDB reenactment IDs: <unix ms>-<set>-<participant>-<level>-<emoji>-<emotion>."""

import re
from typing import NamedTuple

from lightning_fer.schema import EMOTIONS, SPLITS

_ID_PATTERN = re.compile(r"(\d+)-([0-2])-(\d+)-\d+-\d+-([0-6])")


class ReenactmentId(NamedTuple):
    sample: str
    time: float
    split: str
    participant: str
    label: str


def parse_id(text: str) -> ReenactmentId | None:
    match = _ID_PATTERN.fullmatch(text)
    if match is None:
        return None
    unix_ms, split, participant, emotion = map(int, match.groups())
    return ReenactmentId(text, unix_ms / 1000, SPLITS[split], str(participant), EMOTIONS[emotion])
