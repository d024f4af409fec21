"""Readable names of the packaged configs, for LaTeX tables."""

_DISPLAY_NAMES = {
    "svm": "SVM",
    "mlp": "MLP",
    "fea_plus": "MLP+",
    "lstm": "LSTM",
    "sequence_plus": "Sequence model+",
    "fusion_plus": "Fusion+",
    "fusion_plus_sequence": "Fusion+, with sequences",
    "image": "Image model",
    "image_short": "Image model, short schedule",
    "image_paper": "Image model, published rates",
    "image_affectnet": "Image model, with AffectNet",
    "image_plus": "Image model+",
    "image_large": "Image model+, large",
    "late_average": "Late fusion, average",
    "late_weighted": "Late fusion, weighted sum",
    "late_concat": "Late fusion, concatenation",
    "late_bilinear": "Late fusion, bilinear",
    "late_cross_attention": "Late fusion, cross-attention",
    "late_product": "Late fusion, product",
    "late_all_views": "Late fusion, all views",
    "intermediate_concat": "Intermediate fusion, concatenation",
    "intermediate_bilinear": "Intermediate fusion, bilinear",
    "intermediate_cross_attention": "Intermediate fusion, cross-attention",
}
_SUFFIXES = {
    "_calibrated": ", calibrated",
    "_tuned": ", tuned",
    "_lstm": ", with LSTM",
    "_authors": ", published parts",
}
_ACRONYMS = ("mlp", "svm", "lstm", "cnn", "fea")


def format_display_name(config_name: str) -> str:
    """Return a packaged config's readable name. Any other name is capitalized, with spaces for its underscores."""
    if config_name in _DISPLAY_NAMES:
        return _DISPLAY_NAMES[config_name]
    if (imported_name := config_name.removeprefix("authors_")) in _DISPLAY_NAMES:
        return f"{_DISPLAY_NAMES[imported_name]}, published weights"
    for suffix, text in _SUFFIXES.items():
        if config_name.endswith(suffix) and config_name.removesuffix(suffix) in _DISPLAY_NAMES:
            return _DISPLAY_NAMES[config_name.removesuffix(suffix)] + text
    name = " ".join(word.upper() if word in _ACRONYMS else word for word in config_name.split("_"))
    return name[:1].upper() + name[1:]
