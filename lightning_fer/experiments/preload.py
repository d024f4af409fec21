"""The module that the workers' fork server imports."""

from lightning_fer.utils.importing import import_without_gc

import_without_gc("experiments.tasks")
