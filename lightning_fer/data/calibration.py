"""Restricts a calibrated model to the participant that it was calibrated to."""

from collections.abc import Iterable

from lightning_fer.errors import UserError
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.schema import ROUND_COLUMN
from lightning_fer.utils.text import format_truncated_list, get_participant_key


def check_calibrated_participant(
    card: ModelCard, participants: Iterable[object], location: object, column: str | None = None
) -> None:
    """Raise UserError if the model is calibrated and `participants`, from `column` of `location`, names another.

    Empty IDs are accepted. A model that was calibrated on a recording without an ID accepts any single participant.
    """
    expected = card.calibrated_participant
    if expected is None or column == ROUND_COLUMN:  # the rounds of a prompted recording are of one person
        return
    names = {get_participant_key(name): str(name) for name in participants if name != ""}
    others = [name for key, name in names.items() if key != get_participant_key(expected)]
    if others and (expected or len(others) > 1):
        raise UserError(
            f"The model is calibrated to {f'participant {expected}' if expected else 'one participant'}, and "
            f"{location} names {format_truncated_list(others)}. Use the uncalibrated model, or calibrate it to each."
        )
