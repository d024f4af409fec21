"""The trained models that the paper's authors publish, and their download."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from lightning_fer.errors import UserError

AUTHORS = "Thorben Ortmann, Qi Wang and Larissa Putzar"
_MIT = "MIT"  # github.com/thorbenortmann/emohevrdb-dfer licenses its code and the models that it links
_NOT_STATED = "not stated"  # the MIT licenses of the repositories that link these models cover their code
_DOWNLOAD_TIMEOUT_S = 30


@dataclass(frozen=True)
class PublishedModel:
    name: str
    description: str
    architecture: str
    accuracy: float  # on EmoHeVRDB's test set, in percent
    license: str
    drive_id: str

    @property
    def run_name(self) -> str:
        return f"authors_{self.name}"

    @property
    def url(self) -> str:
        return f"https://drive.google.com/file/d/{self.drive_id}/view"

    def download(self, path: Path, out: Path) -> None:
        """Write the file to `path`. `out` is the run directory, for the command in the error message."""
        import gdown  # it imports requests and Beautiful Soup, which only a download needs

        try:
            gdown.download(id=self.drive_id, output=str(path), use_cookies=False, timeout=_DOWNLOAD_TIMEOUT_S)
        except Exception as error:  # gdown, requests and the file system raise different exception types
            raise self.create_download_error(type(error).__name__, out) from error

    def create_download_error(self, reason: str, out: Path) -> UserError:
        return UserError(
            f"Cannot download {self.name} ({reason}). Download it in a browser from {self.url}, and run: "
            f"lightning-fer import FILE.keras --name {self.name} --out {shlex.quote(str(out))}"
        )


PUBLISHED_MODELS = {
    model.name: model
    for model in (
        PublishedModel("mlp", "MLP on one frame of FEAs", "mlp", 71.69, _MIT, "1Pbd3CRPjY2B_jn9ilHyEGZ10RkNgzV4L"),
        PublishedModel("lstm", "LSTM on 30 frames of FEAs", "lstm", 78.31, _MIT, "19mTZPnM31N70cwycBfKGOsrvAMYTWyUD"),
        PublishedModel("image", "EfficientNet-B0", "image", 69.84, _MIT, "1dWeQEf4VkhsVXUWwITMN09Ya-cBVsuNY"),
        PublishedModel(
            "image_affectnet",
            "EfficientNet-B0, also trained on occluded AffectNet",
            "image",
            74.74,
            _NOT_STATED,
            "1hg4dD0Qcfpi4Ra0LO-coQywri7HTZNcf",
        ),
        PublishedModel(
            "late_average",
            "Late fusion of image and mlp, by averaging",
            "late_average",
            76.46,
            _NOT_STATED,
            "1L-LG9GHJ_RolJ8K0A83dGKiwY-xiTIjv",
        ),
        PublishedModel(
            "late_cross_attention",
            "Late fusion of image and mlp, by cross-attention",
            "late_cross_attention",
            78.97,
            _NOT_STATED,
            "19v039pvgQ0dWhdMiOo-ozLN0DlM8xHHv",
        ),
        PublishedModel(
            "intermediate_cross_attention",
            "Intermediate fusion of image and mlp",
            "intermediate_cross_attention",
            80.42,
            _MIT,
            "1qqxmZ4NNWb1bqEZ73BL4SSt-I0v-M1R0",
        ),
    )
}


def get_published_model(name: str) -> PublishedModel:
    if name not in PUBLISHED_MODELS:
        raise UserError(f"There is no published model '{name}'. Choose one of: {', '.join(PUBLISHED_MODELS)}.")
    return PUBLISHED_MODELS[name]
