"""The ptq stage: allocate any budget, and round what is still float."""

from collections import Counter

from bitfold.checkpoint.manifest import Manifest, link_to, read_manifest, write_manifest
from bitfold.config.jobs import PtqJob
from bitfold.files import Metrics
from bitfold.run.workspace import Workspace


def run(job: PtqJob, workspace: Workspace) -> Metrics:
    fused, folder = workspace.folder("fuse"), workspace.output
    metrics: Metrics = {"damping_retries": 0}
    job = job.after({name: entry.scheme for name, entry in read_manifest(fused).layers.items()})
    if job.rounding or job.tables or job.activations or job.float_type:
        from bitfold.checkpoint.changes import Changes
        from bitfold.data.store import TokenFiles
        from bitfold.models.load import open_model
        from bitfold.run.rounding import open_stores, quantize_rest

        rows = TokenFiles(workspace.folder("tokenize")).calibration_rows(job.samples)
        measurement = job.rounding.measurement if job.rounding else None
        with open_stores(job, measurement, workspace) as stores:
            model = Changes.read(fused).apply(open_model(job.model, workspace.models))
            changes, metrics = quantize_rest(model, job, rows, stores)
            changes.write(folder, job.model, link_to(fused))
    else:
        write_manifest(folder, Manifest(kind="model", model=job.model, parent=link_to(fused)))
    written = read_manifest(folder)
    sizes = _sizes(job, [read_manifest(fused), written])
    return sizes | {"layers": len(written.layers)} | metrics


def _sizes(job: PtqJob, manifests: list[Manifest]) -> Metrics:
    """Return the bytes of codes, scales, zeros and float tensors, as a checkpoint stores them."""
    stored: dict[str, tuple[int, int]] = {}
    for manifest in manifests:
        stored |= manifest.floats
        for name, entry in manifest.layers.items():
            rows, columns = entry.shape
            stored[f"{name}.weight"] = rows * columns, entry.scheme.nbytes(rows, columns)
    width = job.model.bytes_per_weight
    # Activation ranges are new tensors, not replacements.
    replaced = sum(count for key, (count, _) in stored.items() if "_quantizer." not in key)
    total = (job.weights - replaced) * width + sum(size for _, size in stored.values())
    in_blocks = sum(
        stored.get(f"{name}.weight", (count, count * width))[1]
        for name, count in job.block_weights.items()
    )
    schemes = {name: entry.scheme for m in manifests for name, entry in m.layers.items()}.values()
    by_bits = Counter(f"{scheme.bits:g}".replace(".", "_") for scheme in schemes)
    types = Counter(scheme.type for scheme in schemes if scheme.type)
    return {
        **({"layers_by_type": dict(sorted(types.items()))} if types else {}),
        **({"layers_by_bits": dict(sorted(by_bits.items()))} if len(by_bits) > 1 else {}),
        "bits_per_weight": 8 * in_blocks / sum(job.block_weights.values()),
        "bytes": total,
        "original_bytes": job.model.weights * width,
    }
