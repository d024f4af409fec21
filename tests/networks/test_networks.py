"""The networks and their optimizations, against reference implementations."""

import copy

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from helpers import get_shared_path
from torch import nn
from torchvision.transforms.v2 import functional as transforms

from lightning_fer import FeaModel
from lightning_fer.data.augmentation import Augmentation
from lightning_fer.networks import intermediate, late
from lightning_fer.networks.fusion import Sizes
from lightning_fer.networks.image import ImageClassifier
from lightning_fer.networks.mlp import Mlp
from lightning_fer.networks.product import AllViews, Product
from lightning_fer.schema import EMOTIONS, FEA_NAMES, mirror_feature_name

SIZES = Sizes(7, 1280, 128)


def test_parameter_counts_match_paper():
    mlp = FeaModel()
    mlp.configure_model()
    heads = (late.Average, late.Concatenation, late.Bilinear, late.CrossAttention, intermediate.CrossAttention)
    counts = [sum(map(torch.numel, module.parameters())) for module in (mlp, *(head(SIZES) for head in heads))]
    assert counts == [16_903, 0, 105, 350, 112, 1_256_455]


@pytest.mark.parametrize(("name", "size"), [("efficientnet_b0", 224), ("efficientnet_b0", 64), ("resnet18", 224)])
def test_optimized_backbone_matches_timm_outputs_and_gradients(name, size):
    torch.manual_seed(0)
    reference = timm.create_model(name, num_classes=0).double().eval()
    for norm in (module for module in reference.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
            tensor.uniform_(0.5, 1.5)
    optimized = ImageClassifier(copy.deepcopy(reference).float(), 7, 0.0, 224)
    optimized.freeze_batchnorm()
    pixels = torch.randint(256, (2, 3, size, size), dtype=torch.uint8)
    expected = reference(transforms.normalize(pixels.double() / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    features = optimized.train().forward_features(pixels)
    assert (features - expected).norm() < 1e-4 * expected.norm()
    expected.square().mean().backward()
    features.square().mean().backward()
    gradients = [
        (actual.grad, reference_tensor.grad)
        for actual, reference_tensor in zip(optimized.backbone.parameters(), reference.parameters(), strict=True)
        if actual.requires_grad
    ]
    actual, reference_tensor = (
        torch.cat([tensor.flatten() for tensor in side]) for side in zip(*gradients, strict=True)
    )
    assert (actual - reference_tensor).norm() < 1e-3 * reference_tensor.norm()


def test_late_heads_match_paper_formulas():
    torch.manual_seed(0)
    p, q = torch.rand(2, 5, 7).softmax(2)
    weighted, concat, bilinear, cross = (
        head_class(SIZES) for head_class in (late.WeightedSum, late.Concatenation, late.Bilinear, late.CrossAttention)
    )
    weighted.shares.data = torch.tensor([1.0, 3.0]).log().view(2, 1, 1)
    a, b = cross.attend_image.weight, cross.attend_fea.weight
    for head, expected in (
        (late.Average(SIZES), ((p + q) / 2).log()),
        (weighted, (0.25 * p + 0.75 * q).log()),
        (concat, torch.hstack([p, q]) @ concat.classifier.weight.T),
        (bilinear, torch.einsum("bi,bj,cij->bc", p, q, bilinear.classifier.weight.view(7, 7, 7))),
        (cross, (q @ a.T).softmax(1) * p + (p @ b.T).softmax(1) * q),
    ):
        torch.testing.assert_close(head(p.log(), q.log()), expected)
    product = Product(SIZES)
    product.exponents.copy_(torch.tensor([0.5, 2]))
    torch.testing.assert_close(product(p.log(), q.log()), (p**0.5 * q**2).log())


@pytest.mark.parametrize("head_class", [intermediate.Concatenation, intermediate.Bilinear, intermediate.CrossAttention])
def test_intermediate_heads_match_paper_formulas(head_class):
    torch.manual_seed(0)
    head, image, fea = head_class(SIZES).eval(), torch.rand(5, 1280), torch.rand(5, 128)
    # A new BatchNorm has mean 0 and variance 1, and Keras's eps is 1e-3.
    u, v = ((x @ side[1].weight.T).relu() / 1.001**0.5 for x, side in ((image, head.image), (fea, head.fea)))
    if head_class is intermediate.Concatenation:
        fused = (torch.hstack([u, v]) @ head.hidden.weight.T).relu()
    elif head_class is intermediate.Bilinear:
        fused = torch.einsum("bi,bj->bij", u, v).reshape(5, -1)
    else:
        fused = torch.hstack([(v @ head.gate_image.weight.T).sigmoid() * u, (u @ head.gate_fea.weight.T).sigmoid() * v])
    torch.testing.assert_close(head(image, fea), fused @ head.classifier[1].weight.T)


@pytest.mark.parametrize(
    ("index", "transform"),
    [
        (0, transforms.horizontal_flip),
        (1, lambda image: transforms.affine(image, 0, [-2, 0], 1, [0, 0], transforms.InterpolationMode.BILINEAR)),
        (3, lambda image: transforms.rotate(image, -36, transforms.InterpolationMode.BILINEAR)),
        (4, lambda image: transforms.affine(image, 0, [0, 0], 1 / 0.9, [0, 0], transforms.InterpolationMode.BILINEAR)),
        (5, lambda image: 0.9 * image + 0.1 * image.mean((2, 3), keepdim=True)),
        (6, lambda image: (image - 25.5).clamp(min=0)),
    ],
)
def test_augmentation_at_its_limit_matches_torchvision(index, transform):
    image, random_values = (
        255 * torch.rand(1, 3, 40, 40, generator=torch.Generator().manual_seed(0)),
        torch.full((1, 7), 0.5),
    )
    random_values[0, index] = 0
    torch.testing.assert_close(Augmentation()(image, random_values), transform(image), atol=0.02, rtol=0)


def test_augmentation_is_sampled_per_image():
    assert len(Augmentation()(torch.rand(1, 3, 16, 16).expand(8, -1, -1, -1) * 255).unique(dim=0)) == 8


def test_mirror_feature_name_swaps_sides_and_directions():
    assert sorted(map(mirror_feature_name, FEA_NAMES)) == sorted(FEA_NAMES)
    names = ["EyesLookLeftL", "JawSidewaysLeft", "MouthRight", "LipFunnelerLB", "ChinRaiserB", "LipsToward"]
    assert list(map(mirror_feature_name, names)) == [
        "EyesLookRightR",
        "JawSidewaysRight",
        "MouthLeft",
        "LipFunnelerRB",
        "ChinRaiserB",
        "LipsToward",
    ]


def test_standardization_of_constant_feature_is_bounded():
    mlp, training = Mlp(2, 2, [4], 0, standardize=True).eval(), torch.tensor([[0.1, 0], [0.9, 1e-45]])
    mlp.fit_standardization(training)
    assert mlp(torch.tensor([[0.5, 0.01]])).abs().max() < 10


@pytest.fixture(scope="module")
def author_outputs():
    """The log-probabilities of the paper's own models, for the 378 test reenactments."""
    directory, columns = get_shared_path("authors-predictions"), [f"p_{name}" for name in EMOTIONS]
    fea, image = (pd.read_csv(directory / name, index_col="sample") for name in ("fea.csv", "image.csv"))
    tables = [image[image["view"] == view].loc[fea.index] for view in ("central", "side")] + [fea]
    outputs = [torch.tensor(table[columns].to_numpy(np.float32)).clamp(min=1e-30).log() for table in tables]
    return *outputs, torch.tensor(list(map(EMOTIONS.index, fea["label"]))), torch.tensor(fea["participant"].to_numpy())


def test_average_of_author_outputs_has_expected_accuracy(author_outputs):
    central, side, fea, labels, _ = author_outputs
    assert sum((late.Average(SIZES)(view, fea).argmax(1) == labels).sum() for view in (central, side)) == 578


@pytest.mark.parametrize(("head_class", "expected"), [(Product, 0.804), (AllViews, 0.817)])
def test_product_of_author_outputs_has_expected_leave_one_out_accuracy(author_outputs, head_class, expected):
    *inputs, labels, participants = author_outputs
    if head_class is Product:
        inputs, labels, participants = (
            [torch.cat(inputs[:2]), inputs[2].repeat(2, 1)],
            labels.repeat(2),
            participants.repeat(2),
        )
    correct_count = 0
    for participant in participants.unique():
        head, is_held_out = head_class(SIZES), participants == participant
        head.fit_on_validation([tensor[~is_held_out] for tensor in inputs], labels[~is_held_out])
        correct_count += (
            (head(*(tensor[is_held_out] for tensor in inputs)).argmax(1) == labels[is_held_out]).sum().item()
        )
    assert correct_count / len(labels) == pytest.approx(expected, abs=0.005)
