"""Which options make two runs the same experiment."""

import copy
import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_fer.runs.migrations import migrate_settings

# Options that say where and how fast a run goes, or what observes it. Each model class lists its own.
_RUNTIME_OPTIONS = {
    "data": ("root", "events", "images", "num_workers", "seal_test", "allow_leakage", "other_study"),
    "trainer": (
        *("accelerator", "strategy", "devices", "num_nodes", "plugins", "benchmark", "sync_batchnorm"),
        *("logger", "log_every_n_steps", "profiler", "default_root_dir", "num_sanity_val_steps"),
        *("enable_progress_bar", "enable_model_summary", "max_time"),
    ),
}
_OBSERVER_SUFFIXES = ("Monitor", "ProgressBar", "ModelSummary", "ModelCheckpoint", "Timer")
# Options that format 2 did not have. At these defaults, a run has the recipe that it had then.
_LATER_DEFAULTS = (
    *(("model.class_weights", "balanced"), ("data.frames_per_epoch", 8192), ("model.fea_loss_weight", 0)),
    *(("model.parts_lr_scale", 0), ("model.input_dropout", 0), ("model.mirror_inference", False)),
    *(("model.fea_distillation", 0), ("model.head_init_scale", 1)),
)
_SEED_DEPENDENT = re.compile(r"^seed|model content$")


@dataclass
class Settings:
    """Plain values, by dotted name. A file that an option names is represented by a hash of its content."""

    values: dict[str, Any]
    defaults: dict[str, Any] = field(default_factory=dict)  # for the options that an older run did not have yet
    legacy_values: dict[str, Any] = field(default_factory=dict)  # what an earlier release stored for the same setting

    @classmethod
    def from_config(cls, config: dict[str, Any], defaults: dict[str, Any]) -> "Settings":
        """`config` has no runtime options."""
        flat_defaults = dict(flatten(defaults))
        values = {name: value for name, value in flatten(config) if (value, flat_defaults.get(name)) != (None, None)}
        return cls(values, flat_defaults)

    def describe_changes(self, stored: dict[str, Any]) -> str:
        """A description of the first five differences. It is empty for the same experiment."""
        stored = migrate_settings(stored)
        old, new = self.defaults | stored, self.defaults | migrate_settings(self.values)
        changes = [
            f"{name}: stored value {old.get(name)}, requested value {new.get(name)}"
            for name in sorted(stored | self.values)
            if old.get(name) not in (new.get(name), self.legacy_values.get(name, new.get(name)))
        ]
        return "; ".join(changes[:5])


def strip_runtime_options(config: Mapping[str, Any], model_runtime_options: Collection[str] = ()) -> dict[str, Any]:
    """The part of a config that goes into a checkpoint."""
    runtime_options = {"model": model_runtime_options, **_RUNTIME_OPTIONS}
    kept = copy.deepcopy({key: config[key] for key in ("seed_everything", *runtime_options) if key in config})
    for section in kept.keys() & runtime_options.keys():
        for name in runtime_options[section]:
            kept[section].get("init_args", kept[section]).pop(name, None)
    data_options = kept.get("data", {}).get("init_args", {})
    if data_options.get("crop") is False:
        data_options["crop"] = None  # it describes those photos, and must not disable the check of other ones
    if trainer := kept.get("trainer"):
        callbacks = trainer.pop("callbacks", None) or []
        callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
        callbacks = [callback for callback in callbacks if not callback["class_path"].endswith(_OBSERVER_SUFFIXES)]
        trainer["callbacks"] = callbacks or None
        kept["trainer"] = {key: value for key, value in trainer.items() if value is not None}
    return kept


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted names, as they are typed on the command line."""
    for key, value in values.items():
        if isinstance(value, Mapping) and not key.endswith("label_map"):
            yield from flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        elif isinstance(value, Mapping):
            yield f"{prefix}{key}", {str(old): new for old, new in value.items()}
        else:
            yield f"{prefix}{key}", value


def strip_seed_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if not _SEED_DEPENDENT.search(name)}


def compute_recipe_digest(settings: dict[str, Any]) -> str:
    """Equal for runs that differ only in their seed, and so in their initial weights."""
    shared = {name: value for name, value in strip_seed_settings(settings).items() if value is not None}
    shared = {name: value for name, value in shared.items() if (name, value) not in _LATER_DEFAULTS}
    return hashlib.sha256(json.dumps(shared, sort_keys=True).encode()).hexdigest()[:16]
