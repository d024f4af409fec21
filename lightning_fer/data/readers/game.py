"""EmojiHeroVR logs: `unix_ms;level;emoji;Emotion;{JSON}`. Emotion is a prompt, used as the label only on request."""

import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_fer.data.readers.delimited import TextFile, wrap_read_errors
from lightning_fer.data.readers.raw_table import RawTable
from lightning_fer.errors import UserError
from lightning_fer.schema import FEA_NAMES

_LINE_PATTERN = re.compile(r'\d+;[^;]*;[^;]*;[^;]*;(\{.*"ExpressionWeights"|\s*$)')
_WEIGHTS_PATTERN = re.compile(r'"ExpressionWeights":\s*\[([^\]]*)\]')
_INVALID_PATTERN = re.compile(r'"(IsValid|ValidExpressions)":\s*false')


def is_game_log(lines: list[str]) -> bool:
    nonempty_lines = [line for line in lines[:20] if line.strip()]
    return sum(bool(_LINE_PATTERN.match(line)) for line in nonempty_lines) > len(nonempty_lines) / 2


class GameLog(RawTable):
    def __init__(self, path: Path, prompts_are_labels: bool) -> None:
        emotion_column = "Emotion" if prompts_are_labels else "prompt"
        super().__init__(path, ["timestamp", "level", "emoji", emotion_column, *FEA_NAMES])

    def iter_chunks(self, text: Collection[int]) -> Iterator[pd.DataFrame]:
        with wrap_read_errors(self.path), TextFile(self.path) as file:
            lines = ((row, line.replace("\0", "")) for row, line in enumerate(file, 1) if line.strip("\0\r\n "))
            while block := dict(islice(lines, 20_000)):
                metadata, weights = zip(*(self._parse_row(*item) for item in block.items()), strict=True)
                parts = pd.DataFrame(metadata, list(block), dtype=object), pd.DataFrame(np.array(weights), list(block))
                yield pd.concat(parts, axis=1, ignore_index=True)

    def _parse_row(self, line_number: int, line: str) -> tuple[list[str], np.ndarray]:
        cells = [*line.split(";", 4), "", "", "", ""][:5]
        weights = np.full(len(FEA_NAMES), np.nan, np.float32)
        try:
            if line.count(";") < 4 or (cells[4].strip() and not _INVALID_PATTERN.search(cells[4])):
                weights[:] = _WEIGHTS_PATTERN.findall(cells[4])[0].split(",")[: len(FEA_NAMES)]
        except (IndexError, ValueError) as error:
            if line.endswith("\n"):
                raise UserError(
                    f"{self.path}, line {line_number}: expected five fields and 63 weights. Remove the line."
                ) from error
            self.may_be_truncated = True
            weights[-1] = np.inf
        return [*cells[:3], "" if cells[3] == "None" else cells[3]], weights
