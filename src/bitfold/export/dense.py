"""The format `dense`: a plain transformers folder in float32."""

from pathlib import Path

from bitfold.config.layout import Layout
from bitfold.export.exporter import (
    TRANSFORMERS_EXAMPLE,
    Exporter,
    ExportInput,
    Written,
    stock_loading,
)


class Dense(Exporter):
    library, example = "transformers", TRANSFORMERS_EXAMPLE
    advice = "In the type that config.json names, no weight is rounded again."

    def write(self, given: ExportInput, folder: Path) -> Written:
        from bitfold.export.transformers_folder import stock_tensors, write_weights

        tensors = stock_tensors(given.final.model)
        write_weights(given.final, folder, tensors, lambda key: {key: tensors[key]})
        given.final.save_settings(folder)
        return Written()

    def verify(self, given: ExportInput, folder: Path) -> float:
        from bitfold.export.stock_check import verify_folder

        return verify_folder(given.final, folder)

    def extra_memory(self, layout: Layout) -> int:
        return stock_loading(layout, packed=False)

    def disk_bytes(self, layout: Layout, packed: float, trained: float) -> float:
        return 4 * layout.weights
