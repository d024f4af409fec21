"""Names of the splits, views, classes and features, shared by the whole package."""

import hashlib
import re
from collections.abc import Iterable
from typing import Literal

Split = Literal["train", "validation", "test"]
Origin = Literal["emohevrdb", "synthetic", "other"]

SPLITS: tuple[Split, ...] = ("train", "validation", "test")
VIEWS = ("central", "side")  # EmoHeVRDB's cameras 0 and 1
EMOTIONS = ("anger", "disgust", "fear", "happiness", "neutral", "sadness", "surprise")  # its labels 0..6
SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training", "trainingset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validationset", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
IMAGE_SIZE = 224
SEQUENCE_LENGTH = 30
ROUND_COLUMN = "round"  # the column of a prompted recording that can substitute for the participant column
FEA_COUNT_WITH_TONGUE = 70  # newer SDKs add 7 tongue blendshapes
_SIDE_PATTERN = re.compile(r"Left|Right|[LR](?=[BT]?$)")

SYNTHETIC_NOTICE = "Synthetic data: these results say nothing about EmoHeVRDB or real faces."

# In the order of Meta's Face Tracking API.
FEA_NAMES = tuple(
    """
    BrowLowererL BrowLowererR CheekPuffL CheekPuffR CheekRaiserL CheekRaiserR CheekSuckL CheekSuckR
    ChinRaiserB ChinRaiserT DimplerL DimplerR EyesClosedL EyesClosedR EyesLookDownL EyesLookDownR
    EyesLookLeftL EyesLookLeftR EyesLookRightL EyesLookRightR EyesLookUpL EyesLookUpR InnerBrowRaiserL
    InnerBrowRaiserR JawDrop JawSidewaysLeft JawSidewaysRight JawThrust LidTightenerL LidTightenerR
    LipCornerDepressorL LipCornerDepressorR LipCornerPullerL LipCornerPullerR LipFunnelerLB LipFunnelerLT
    LipFunnelerRB LipFunnelerRT LipPressorL LipPressorR LipPuckerL LipPuckerR LipStretcherL LipStretcherR
    LipSuckLB LipSuckLT LipSuckRB LipSuckRT LipTightenerL LipTightenerR LipsToward LowerLipDepressorL
    LowerLipDepressorR MouthLeft MouthRight NoseWrinklerL NoseWrinklerR OuterBrowRaiserL OuterBrowRaiserR
    UpperLidRaiserL UpperLidRaiserR UpperLipRaiserL UpperLipRaiserR
    """.split()  # noqa: SIM905
)
_ARKIT_SIDED = """
    browDown browOuterUp cheekSquint eyeBlink eyeLookDown eyeLookIn eyeLookOut eyeLookUp eyeSquint eyeWide jaw mouth
    mouthDimple mouthFrown mouthLowerDown mouthPress mouthSmile mouthStretch mouthUpperUp noseSneer
"""
_ARKIT_OTHERS = """
    browInnerUp cheekPuff jawForward jawOpen mouthClose mouthFunnel mouthPucker mouthRollLower mouthRollUpper
    mouthShrugLower mouthShrugUpper tongueOut
"""
ARKIT_NAMES = tuple(
    sorted([*_ARKIT_OTHERS.split(), *(name + side for name in _ARKIT_SIDED.split() for side in ("Left", "Right"))])
)


FACE_REGIONS = ("upper_face", "lower_face", "gaze")
# As in FACS, the upper face is the brows, the eyelids and the cheek raiser.
_UPPER_FACE_PATTERN = re.compile(
    r"brow|eye|lid(tightener|raiser)|cheek(raiser|squint)|^au[_ ]?0?([124567]|4[1-6])(?!\d)", re.IGNORECASE
)


def get_face_region(feature: str) -> str:
    """Return the one of FACE_REGIONS that a Quest Pro activation, ARKit blendshape or action unit belongs to."""
    if re.match(r"eyes?look", feature, re.IGNORECASE):
        return "gaze"
    return "upper_face" if _UPPER_FACE_PATTERN.search(feature) else "lower_face"


def is_emohevrdb(test_ids: Iterable[str]) -> bool:
    """Whether these are exactly the 378 reenactments of EmoHeVRDB's test set."""
    digest = hashlib.sha256("\n".join(sorted(set(test_ids))).encode()).hexdigest()
    return digest == "9cda687bf3a2eb4f58b6e7bbc90e5f830805eb822e4148169a4f41b41749049e"


def mirror_feature_name(feature: str) -> str:
    """Swap left and right in a feature name: EyesLookLeftL ↔ EyesLookRightR."""
    opposite = {"Left": "Right", "Right": "Left", "L": "R", "R": "L"}
    return _SIDE_PATTERN.sub(lambda side: opposite[side[0]], feature)


def strip_feature_side(feature: str) -> str:
    """Remove the left and right markers from a feature name."""
    return _SIDE_PATTERN.sub("", feature).rstrip("_ ")
