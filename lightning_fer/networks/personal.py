"""An FEA classifier that can be calibrated to a participant with a few labeled examples.

A frame is modeled as the sum of the class mean, a participant offset, a participant-by-class interaction and
residual noise. Training estimates the covariance of the last three. Calibration then computes shrinkage estimates
of a new participant's offset and interactions.
"""

import torch
from torch import Tensor, nn

from lightning_fer.networks.layers import create_dense_layer

# Selected on the validation participants of RAVDESS: docs/calibration.md.
_SHRINKAGE = {"offset": 0.5, "interaction": 0.5, "noise": 0.1}  # of each covariance, toward its mean variance
_PROTOTYPE_WEIGHT = 0.5  # of the log-likelihood under the participant's class prototypes, relative to the logits
_POPULATION_WEIGHT = 0.5  # the fraction of the population log-likelihood that the logits already contain
_MAX_NORMALIZED_VALUE = 4.0  # after asinh: about 27 standard deviations


class Personal(nn.Module):
    centre: Tensor
    spread: Tensor
    means: Tensor  # [classes, features], in asinh-transformed z-scores, like the buffers below
    variety: Tensor  # [features]: the mean within-participant standard deviation
    covariances: Tensor  # [3, features, features], in the order of _SHRINKAGE
    offset: Tensor  # this and the buffers below are one participant's calibration
    scale: Tensor
    trust: Tensor  # the weight of the calibrated head: 0 without a calibration, and 1 with examples of every class
    shown: Tensor  # [classes]: mask of the classes that have a calibration example
    likeness: Tensor  # [classes, features + 1]: weights and bias of each class's prototype score

    def __init__(self, features: int, classes: int, hidden: int, dropout: float, noise: float) -> None:
        super().__init__()
        self.width, self.noise = hidden + classes, noise
        self.anyone, self.known = (
            nn.Sequential(
                create_dense_layer(features, hidden),
                nn.GELU(),
                nn.Dropout(dropout),
                create_dense_layer(hidden, classes),
            )
            for _ in range(2)
        )
        zeros = {"centre": [features], "means": [classes, features], "covariances": [3, features, features]}
        zeros |= {"offset": [features], "trust": [], "shown": [classes], "likeness": [classes, features + 1]}
        for name, shape in zeros.items():
            self.register_buffer(name, torch.zeros(shape))
        for name in ("spread", "variety", "scale"):
            self.register_buffer(name, torch.ones(features))

    def normalize_features(self, fea: Tensor) -> Tensor:
        """Return asinh of the z-scores, to limit outliers. It is written out because the ONNX exporter lacks it."""
        z = (fea - self.centre) / self.spread
        return z.sign() * (z.abs() + (z * z + 1).sqrt()).log().clamp(max=_MAX_NORMALIZED_VALUE)

    def forward_generic(self, x: Tensor) -> Tensor:
        return self.anyone(self._add_noise(x))

    def forward_calibrated(self, x: Tensor, offset: Tensor, scale: Tensor) -> Tensor:
        return self.known(self._add_noise((x - offset) / scale))

    def forward(self, fea: Tensor) -> Tensor:
        x = self.normalize_features(fea)
        if self.training:
            return self.forward_generic(x)
        logits = torch.lerp(
            self.forward_generic(x), self.forward_calibrated(x, self.offset, self.scale), self.trust
        ).log_softmax(1)
        # Prototype scores only redistribute probability among the classes with a calibration example.
        mask = -1e4 * (1 - self.shown)
        adjusted = (logits + x @ self.likeness[:, :-1].T + self.likeness[:, -1] + mask).log_softmax(1)
        return torch.where(self.shown > 0, adjusted + (logits + mask).logsumexp(1, keepdim=True), logits)

    def forward_features(self, fea: Tensor) -> Tensor:
        """Return the hidden layer and the probabilities, through which calibration affects an intermediate fusion."""
        return torch.cat([self.anyone[:2](self.normalize_features(fea)), self(fea).softmax(1)], 1)

    @torch.no_grad()
    def describe(self, fea: Tensor, labels: Tensor, participants: Tensor, min_std: float) -> None:
        """Estimate the means and covariances from the training set. `participants` holds indices from 0."""
        std = fea.std(0, correction=0).clamp(min=min_std)
        self.centre = fea.mean(0)
        self.spread = torch.where(std > 1e-6 * self.centre.abs() + 1e-30, std, 1)
        x, class_count = self.normalize_features(fea), len(self.means)
        cell_count = (int(participants.max()) + 1) * class_count
        cells, counts = _compute_group_means(x, participants * class_count + labels, cell_count)
        cells = cells.unflatten(0, (-1, class_count))  # [participants, classes, features]
        is_observed = counts.view(-1, class_count, 1) > 0
        self.means = cells.sum(0) / is_observed.sum(0).clamp(min=1)
        offsets = ((cells - self.means) * is_observed).sum(1) / is_observed.sum(1)
        interactions = (cells - self.means - offsets[:, None])[is_observed[..., 0]]
        residuals = x - cells[participants, labels]
        estimates = [effects.T @ effects / len(effects) for effects in (offsets, interactions)]
        noise = residuals.T @ residuals / max(len(x) - len(interactions), 1)
        estimates.append(noise + 0.1 * estimates[1])  # with one example for each class, the residuals miss the noise
        identity = torch.eye(x.shape[1], device=x.device)
        for covariance, estimate, shrinkage in zip(self.covariances, estimates, _SHRINKAGE.values(), strict=True):
            covariance.copy_((1 - shrinkage) * estimate + (shrinkage * estimate.diagonal().mean() + 1e-3) * identity)
        self.variety = (
            _compute_group_means((x - offsets[participants]).square(), participants, len(offsets))[0].sqrt().mean(0)
        )

    @torch.no_grad()
    def compute_calibration(self, fea: Tensor, labels: Tensor, example_counts: Tensor) -> dict[str, Tensor]:
        """Return the calibration buffers for one participant's frames. Classes are weighted equally.

        `example_counts` is the number of independent examples of each class among the frames.
        """
        x, class_count = self.normalize_features(fea), len(self.means)
        offset_covariance, interaction, noise = self.covariances
        class_means, counts = _compute_group_means(x, labels, class_count)
        is_observed = counts > 0
        observed_count = is_observed.sum()
        mean_covariance = interaction + noise / example_counts[is_observed].float().mean()
        deviation = (class_means - self.means)[is_observed].mean(0)
        offset = offset_covariance @ torch.linalg.solve(offset_covariance + mean_covariance / observed_count, deviation)
        variances = _compute_group_means((x - offset).square(), labels, class_count)[0]
        variance = (variances.sum(0) + (class_count - observed_count) * self.variety.square()) / class_count
        prior_means = self.means + offset
        gain = torch.linalg.solve(mean_covariance, interaction)
        prototypes = prior_means + (class_means - prior_means) @ gain  # [classes, features]
        weights = _compute_lda_weights(prototypes, noise + interaction - interaction @ gain)
        weights = weights - _POPULATION_WEIGHT * _compute_lda_weights(prior_means, noise + interaction)
        return {
            "offset": offset,
            "scale": (variance.sqrt() + 0.5) / 1.2,  # the 0.5 avoids amplifying a nearly constant feature
            "trust": (observed_count / class_count).sqrt(),
            "shown": is_observed.float(),
            "likeness": _PROTOTYPE_WEIGHT * weights * is_observed[:, None],
        }

    def _add_noise(self, x: Tensor) -> Tensor:
        return x + self.noise * torch.randn_like(x) if self.training else x


def _compute_group_means(x: Tensor, groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each group's mean and size. An empty group has a mean of 0."""
    sizes = groups.bincount(minlength=count)
    return x.new_zeros(count, x.shape[1]).index_add_(0, groups, x) / sizes.clamp(min=1)[:, None], sizes


def _compute_lda_weights(means: Tensor, covariance: Tensor) -> Tensor:
    """Return each class's Gaussian log density as weights and a bias, without the terms that all classes share."""
    weights = torch.linalg.solve(covariance, means.T).T
    return torch.cat([weights, -(weights * means).sum(1, keepdim=True) / 2], 1)
