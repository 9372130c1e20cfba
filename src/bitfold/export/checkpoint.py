"""The format `bitfold`: a checkpoint that needs nothing from its source."""

from pathlib import Path

from bitfold.export.exporter import Exporter, ExportInput, Written


class Checkpoint(Exporter):
    library, advice = "bitfold", "With bitfold:"
    example = "import bitfold\n\nmodel = bitfold.load(FOLDER).model"
    holds_activations = True

    def write(self, given: ExportInput, folder: Path) -> Written:
        given.final.save(folder)
        return Written()

    def verify(self, given: ExportInput, folder: Path) -> float:
        from bitfold.checkpoint.standalone import Standalone
        from bitfold.export.checked import check_carried, weight_error
        from bitfold.models.graph import Weights

        loaded = Standalone.load(folder, given.final.ref.trust_remote_code)
        check_carried(loaded.changes.carried, given.final)
        return weight_error(Weights(loaded.model), Weights(given.final.model))
