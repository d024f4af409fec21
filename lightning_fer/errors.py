"""Errors that the user can fix. The CLI prints them without a traceback."""

import re
from collections.abc import Sequence

_MAX_PROBLEMS_PER_GROUP = 3


class UserError(Exception):
    """Its message names the file, the location and the remedy."""


class InputTooLargeError(UserError):
    """The input exceeds a documented size limit."""


class DivergenceError(UserError):
    """The loss is NaN or infinite."""


class DataError(UserError):
    """All problems of a data set. The message groups them by remedy, which is each problem's last sentence."""

    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__(problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        groups: dict[str, list[str]] = {}
        for problem in self.problems:
            groups.setdefault(re.sub(r"\d+", "", problem.rpartition(". ")[2]), []).append(problem)
        lines = [f"The data has {len(self.problems):,} problems:"]
        for problems in groups.values():
            lines += [f"  - {problem}" for problem in problems[:_MAX_PROBLEMS_PER_GROUP]]
            if len(problems) > _MAX_PROBLEMS_PER_GROUP:
                lines.append(
                    f"    and {len(problems) - _MAX_PROBLEMS_PER_GROUP:,} more of this kind, {len(problems):,} in all."
                )
        return "\n".join(lines)
