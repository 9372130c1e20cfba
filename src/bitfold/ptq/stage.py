"""The ptq stage."""

from collections import Counter
from pathlib import Path

from bitfold.config.jobs import PtqJob
from bitfold.files import ARTIFACTS, Metrics, hash_values
from bitfold.models.manifest import MANIFEST, Manifest, link_to, read_manifest, write_manifest

FUSED = ARTIFACTS / "fuse"


def run(job: PtqJob, folder: Path) -> Metrics:
    events: Metrics = {"damping_retries": 0}
    if job.rounding or job.activations:
        from bitfold.data.store import TOKENS
        from bitfold.models.checkpoint import open_changed
        from bitfold.ptq.finish import quantize_rest
        from bitfold.resuming import resume_folder, run_key
        from bitfold.solve.journal import Journal
        from bitfold.solve.rounding import calibration_rows

        with resume_folder(run_key(job, TOKENS / "train.arrow", FUSED / MANIFEST)) as scratch:
            rows, journal = calibration_rows(job.samples), Journal(scratch)
            changes = quantize_rest(open_changed(job.model, FUSED), job, rows, journal)
            changes.write(folder, job.model, link_to(FUSED))
        events |= {**journal.events, "sample_sha256": hash_values(rows)}
        if job.rounding and job.rounding.solver == "guided":
            events["equalized_layers"] = journal.equalization.layers
    else:
        write_manifest(folder, Manifest(kind="model", model=job.model, parent=link_to(FUSED)))
    own = read_manifest(folder)
    return {**_sizes(job, [read_manifest(FUSED), own]), "layers": len(own.layers), **events}


def _sizes(job: PtqJob, manifests: list[Manifest]) -> Metrics:
    """Bytes of codes, scales, zeros and float tensors, as the checkpoint format stores them."""
    stored: dict[str, tuple[int, int]] = {}
    for manifest in manifests:
        stored |= manifest.floats
        for name, entry in manifest.layers.items():
            rows, columns = entry.shape
            stored[f"{name}.weight"] = rows * columns, entry.scheme.stored_bytes(rows, columns)
    width = job.model.bytes_per_weight
    # Activation ranges are new tensors, not replacements.
    replaced = sum(count for key, (count, _) in stored.items() if "_quantizer." not in key)
    total = (job.weights - replaced) * width + sum(size for _, size in stored.values())
    in_blocks = sum(
        stored.get(f"{name}.weight", (count, count * width))[1]
        for name, count in job.block_weights.items()
    )
    widths = Counter(
        f"{e.scheme.bits:g}".replace(".", "_") for m in manifests for e in m.layers.values()
    )
    return {
        **({"layers_by_bits": dict(sorted(widths.items()))} if len(widths) > 1 else {}),
        "bits_per_weight": 8 * in_blocks / sum(job.block_weights.values()),
        "bytes": total,
        "original_bytes": job.model.weights * width,
    }
