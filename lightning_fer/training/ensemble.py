"""An ensemble of trained models, such as the seeds of one config."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Self

from torch import Tensor, nn

from lightning_fer.data.inputs import has_image_input
from lightning_fer.data.loader import Batch
from lightning_fer.errors import UserError
from lightning_fer.networks.ensemble import Ensemble
from lightning_fer.runs.model_card import ModelCard, Provenance
from lightning_fer.training.classifier import Classifier
from lightning_fer.training.fusion_parts import CustomForwardAdapter, create_part_card, rebuild_part


class EnsembleModel(Classifier):
    """Averages the probabilities of its members. `from_members` creates it, and it is not trained."""

    beyond_paper = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._members: list[Classifier] = []

    @classmethod
    def from_members(cls, members: Sequence[Classifier]) -> Self:
        """The members must have the same inputs, classes and features. The first gives the data options."""
        if len(members) < 2:
            raise UserError(f"An ensemble needs at least two trained models, got {len(members)}.")
        first = members[0].card
        takes_features = not all(has_image_input([name]) for name in members[0].inputs)
        for position, member in enumerate(members, 1):
            for name in ("inputs", "classes", "crops", "calibrated_participant", *["features"] * takes_features):
                if getattr(member.card, name) != getattr(first, name):
                    raise UserError(
                        f"Model {position} of the ensemble differs from the first in its {name}: "
                        f"{getattr(member.card, name)} and {getattr(first, name)}. Give runs of the same data."
                    )
            if member.has_custom_forward and len(member.inputs) > 1:
                raise UserError(f"Model {position} is a fusion with its own forward. Fuse two ensembles instead.")
        model = cls()
        model._members = list(members)
        cards = [member.card for member in members]
        provenance = replace(
            reduce(Provenance.inherit, (card.provenance for card in cards)),
            fitted_on_validation=any(card.provenance.fitted_on_validation for card in cards),
            has_participant_ids=all(card.provenance.has_participant_ids for card in cards),
        )
        card = replace(
            model.card,
            name=f"{first.name}_ensemble",
            config=model.card.config | {key: first.config[key] for key in ("data",) if key in first.config},
            classes=first.classes,
            features=first.features,
            inputs=list(members[0].inputs),
            parts={f"member_{index}": create_part_card(card) for index, card in enumerate(cards)},
            tolerates_missing=all(card.tolerates_missing for card in cards),
            provenance=provenance,
        )
        model.restore(card)
        return model.eval()

    def restore(self, card: ModelCard, weights: Mapping[str, Tensor] | None = None, strict: bool = True) -> None:
        self._members = self._members or [rebuild_part(card, name) for name in card.parts]
        self.inputs = tuple(card.inputs)
        super().restore(card, weights, strict)

    def create_network(self, card: ModelCard) -> nn.Module:
        if not self._members:
            raise UserError("An ensemble is not trained. Create it with `lightning-fer ensemble RUN RUN ...`.")
        networks = [
            CustomForwardAdapter(member, reads_features=False) if member.has_custom_forward else member.network
            for member in self._members
        ]
        return Ensemble(networks)

    def forward(self, *inputs: Tensor, present: Tensor | None = None, **named: Tensor) -> Tensor:
        """[B, classes] log-probabilities. `present` is [B, inputs], for members that tolerate missing inputs."""
        mask = {"present": present} if present is not None and self.card.tolerates_missing else {}
        return self.network(*inputs, *(named[name] for name in self.inputs[len(inputs) :]), **mask)

    def compute_logits(self, batch: Batch) -> Tensor:
        return self(*(batch[name] for name in self.inputs), present=batch.get("present"))

    def configure_optimizers(self) -> Any:
        raise UserError("An ensemble is not trained. Train its members, and create it again.")
