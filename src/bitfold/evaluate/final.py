"""The model that the pipeline ends with."""

from bitfold.config.jobs import ModelRef
from bitfold.files import ARTIFACTS
from bitfold.models.checkpoint import open_changed
from bitfold.models.deferred import settle
from bitfold.models.loading import best_device
from bitfold.models.structure import Model


def load_final(ref: ModelRef) -> Model:
    return settle(open_changed(ref, ARTIFACTS / "ptq"), best_device())
