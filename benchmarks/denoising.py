"""Hyperspectral denoising beside PCA + BM3D and FastHyDe.

FastHyDe needs an environment of its own: set POLYADIC_HYDE to that environment's python.
"""

import os
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage

import polyadic as pa
from benchmarks import data
from benchmarks.harness import measure_peak_bytes, print_header, print_row, time_call
from polyadic.cli import main
from polyadic.kernels.arrays import HostArray

# Its default rescales each band, which makes equal noise unequal and scores lower.
_FASTHYDE = """
import sys, time, hyde, numpy, torch
cube = torch.from_numpy(numpy.load(sys.argv[1]))
hyde.FastHyDe()(cube[:32, :32].clone(), k_subspace=1, normalize=False)
start = time.perf_counter()
signal = hyde.FastHyDe()(cube, normalize=False)
print(time.perf_counter() - start)
numpy.save(sys.argv[1], signal.numpy())
"""


def mix_spectra(abundances: HostArray, bands: int) -> HostArray:
    """Return a scene of materials with smooth random spectra; ``abundances`` has them last."""
    walks = np.random.default_rng(1).standard_normal((abundances.shape[2], bands)).cumsum(axis=1)
    spectra = ndimage.gaussian_filter1d(walks, 3)
    return np.asarray(abundances @ (spectra - spectra.min(axis=1, keepdims=True)))


def create_fields(side: int = 128, bands: int = 100) -> HostArray:
    """Return polygons of 8 materials, with soft edges, under uneven light."""
    rng = np.random.default_rng(2)
    seeds = rng.random((side, side)) < 0.004
    nearest = ndimage.distance_transform_edt(~seeds, None, False, return_indices=True)
    abundances = rng.dirichlet(np.full(8, 0.2), (side, side))[*nearest]
    light = 1 + ndimage.gaussian_filter(rng.standard_normal((side, side, 1)), 3)
    return mix_spectra(ndimage.gaussian_filter(abundances, (0.6, 0.6, 0)) * light, bands)


def create_photographs() -> HostArray:
    """Return 31 bands in which five unrelated photographs and textures are the abundances."""
    from skimage import data as images

    names = ("camera", "brick", "grass", "moon", "coins")
    layers = [getattr(images, name)()[44:300:2, 100:356:2] for name in names]
    return mix_spectra(np.dstack(layers) / 255, 31)


def read_cube(name: str) -> HostArray:
    return np.array(pa.read(data.DATA / name), dtype=float)


SCENES: dict[str, Callable[[], HostArray]] = {
    "Jasper Ridge": partial(read_cube, "jasperRidge2_R198.hdr"),
    "Urban crop": partial(data.load_matlab, "HYDICE-urban.mat", "data"),
    "Indian Pines": data.load_pines,
    "corn kernel": partial(read_cube, "corn-kernel-hyperspectral.hdr"),
    "fields": create_fields,
    "photographs": create_photographs,
}


def add_noise(scene: str, kind: str) -> tuple[HostArray, HostArray]:
    """Return the scene scaled to [0, 1], and a copy with ``"equal"`` or ``"by band"`` noise."""
    clean = SCENES[scene]()
    clean = (clean - clean.min()) / np.ptp(clean)
    rng = np.random.default_rng(7)
    sigma = 0.1 if kind == "equal" else rng.uniform(0.02, 0.2, clean.shape[2])
    return clean, clean + sigma * rng.standard_normal(clean.shape)


def add_fault(cube: HostArray, fault: str) -> HostArray:
    """Give a fifth of the bands 3 to 10 dead lines each, or stripes; add 5% impulses to all."""
    rng, cube = np.random.default_rng(8), cube.copy()
    _, width, bands = cube.shape
    for band in rng.choice(bands, bands // 5, replace=False):
        if fault == "stripes":
            columns = rng.choice(width, width // 5, replace=False)
            cube[:, columns, band] += rng.uniform(-0.25, 0.25, len(columns))
        else:
            cube[:, rng.choice(width, rng.integers(3, 11), replace=False), band] = 0
    if fault != "stripes":
        mask = rng.random(cube.shape) < 0.05
        values = rng.random(mask.sum())
        cube[mask] = values.round() if fault == "salt and pepper" else values
    return cube


def compute_psnr(cube: HostArray, clean: HostArray) -> float:
    return float(np.mean(-10 * np.log10(np.mean((cube - clean) ** 2, axis=(0, 1)))))


def run_pca_bm3d(cube: HostArray) -> HostArray:
    """Whiten by regression, keep components above the Marchenko-Pastur edge, and run BM3D."""
    from bm3d import bm3d

    mean = cube.mean(axis=(0, 1))
    spectra = (cube - mean).reshape(-1, cube.shape[2])
    pixels, bands = spectra.shape
    scatter = spectra.T @ spectra
    sigma = 1 / np.sqrt(np.diag(np.linalg.inv(scatter)) * (pixels - bands))
    power, vectors = np.linalg.eigh(scatter / np.outer(sigma, sigma) / pixels)
    basis = vectors[:, power > (1 + np.sqrt(bands / pixels)) ** 2]
    images = (spectra @ (basis / sigma[:, None])).T.reshape(-1, *cube.shape[:2])
    scores = np.dstack([bm3d(image, 1.0) for image in images])
    return np.asarray(scores @ (basis.T * sigma) + mean)


def run_fasthyde(cube: HostArray) -> tuple[float, HostArray]:
    """Return the seconds of one warm call, without start-up, and its result."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "cube.npy")
        np.save(path, cube)
        command = [os.environ["POLYADIC_HYDE"], "-W", "ignore", "-c", _FASTHYDE, str(path)]
        return float(subprocess.check_output(command).split()[-1]), np.load(path)


def benchmark_peers(scenes: slice) -> None:
    """Compare PSNR and time. FastHyDe runs on equal noise only, as it fails on the other kind."""
    warm = add_noise("fields", "equal")[1][:40, :40]
    pa.denoise(warm), run_pca_bm3d(warm)
    names = ("ours", "PCA + BM3D", "FastHyDe")
    print_header(
        "scene, noise", *(f"{n}, dB" for n in names), "ours, s", *(f"vs {n}" for n in names[1:])
    )
    for scene in list(SCENES)[scenes]:
        for kind in ("equal", "by band"):
            clean, cube = add_noise(scene, kind)
            runs = [
                time_call(lambda c=cube: pa.denoise(c).signal),
                time_call(partial(run_pca_bm3d, cube)),
            ]
            if kind == "equal" and "POLYADIC_HYDE" in os.environ:
                runs.append(run_fasthyde(cube))
            scores = [f"{compute_psnr(signal, clean):.2f}" for _, signal in runs]
            ratios = [f"{seconds / runs[0][0]:.1f}x" for seconds, _ in runs[1:]]
            absent = [""] * (3 - len(runs))
            print_row(f"{scene}, {kind}", *scores, *absent, runs[0][0], *ratios, *absent)


def benchmark_faults() -> None:
    """Show what each kind of sensor fault costs, on top of noise by band."""
    kinds = ("salt and pepper", "random impulses", "stripes")
    print_header("scene", "no fault, dB", *kinds)
    for scene in SCENES:
        clean, cube = add_noise(scene, "by band")
        baseline = compute_psnr(pa.denoise(cube).signal, clean)
        scores = [compute_psnr(pa.denoise(add_fault(cube, kind)).signal, clean) for kind in kinds]
        print_row(scene, f"{baseline:.2f}", *(f"{score - baseline:+.2f}" for score in scores))


def benchmark_tiles() -> None:
    """Compare on a scene of many tiles, which are all alike, so that one basis suits them all."""
    clean = np.pad(add_noise("Urban crop", "equal")[0], ((80, 80), (100, 100), (0, 0)), "symmetric")
    cube = clean + 0.1 * np.random.default_rng(7).standard_normal(clean.shape)
    print_header("ours, dB", "PCA + BM3D, dB")
    print_row(
        *(
            f"{compute_psnr(signal, clean):.2f}"
            for signal in (pa.denoise(cube).signal, run_pca_bm3d(cube))
        )
    )


def benchmark_global_method() -> None:
    """Score the classic method."""
    print_header("scene, noise", "rank 100, dB", "automatic rank", "dB", "s")
    for scene in list(SCENES)[:2]:
        for kind in ("equal", "by band"):
            clean, cube = add_noise(scene, kind)
            fixed = pa.denoise(cube, method="global", rank=100)
            seconds, auto = time_call(partial(pa.denoise, cube, method="global"), repeats=1)
            scores = [f"{compute_psnr(result.signal, clean):.2f}" for result in (fixed, auto)]
            print_row(f"{scene}, {kind}", scores[0], auto.model.rank, scores[1], seconds)


def benchmark_large_file() -> None:
    """Denoise int16 files of 200 bands from the command line."""
    pines = data.load_pines()
    print_header("pixels", "s", "microseconds per pixel", "MB allocated")
    with tempfile.TemporaryDirectory() as directory:
        source, output = Path(directory, "in.npy"), Path(directory, "out.npy")
        for side in (250, 500, 1000):
            cube = np.lib.format.open_memmap(source, "w+", np.int16, (side, side, 200))
            rng = np.random.default_rng(7)
            mirrored = np.pad(np.arange(145), (0, side - 145), "symmetric")
            for line, origin in zip(cube, mirrored, strict=True):
                line[:] = pines[origin, mirrored] + 300 * rng.standard_normal(line.shape, "f4")
            cube.flush()
            job = partial(_run_command, "denoise", str(source), str(output))
            size = measure_peak_bytes(job)  # Tracing slows it, so it is timed apart.
            seconds = time_call(job, repeats=1)[0]
            print_row(f"{side} x {side}", seconds, 1e6 * seconds / side**2, size / 1e6)


def benchmark_targets() -> None:
    """Plant a target of 10 sigma in real scenes with added noise, and report what is retained."""
    regions = [np.s_[9, 9], np.s_[9, 5:7], np.s_[9, 5:25], np.s_[:, 9], np.s_[5:25, 5:25]]
    print_header("scene, bands", "1 pixel", "2 pixels", "20 in a row", "a column", "20 x 20")
    for name in ("enmap_potsdam_tile_96_96.tif", "corn-kernel-hyperspectral.hdr"):
        clean = read_cube(name)
        clean = clean[..., ~np.isnan(clean).any(axis=(0, 1))]
        sigma = 0.02 * np.ptp(clean)
        cube = clean + sigma * np.random.default_rng(7).standard_normal(clean.shape)
        for band_count in (1, 3, 100):
            retained = []
            for region in regions:
                target = np.zeros_like(clean)
                target[*region, 60 : 60 + band_count] = 10 * sigma
                excess = pa.denoise(cube + target).signal - clean
                retained.append(f"{excess[target > 0].mean() / (10 * sigma):.2f}")
            print_row(f"{name[:5]}, {band_count}", *retained)


def benchmark_anomalies() -> None:
    """Score the 21 vehicle pixels of the Urban crop, which has only its own noise."""
    is_vehicle = data.load_matlab("HYDICE-urban.mat", "map").ravel() > 0
    scores = pa.denoise(data.load_urban()).compute_anomaly_scores().ravel()
    auc = np.mean(scores[is_vehicle, None] > scores[~is_vehicle])
    print_header("AUC", "vehicles among the top 21")
    print_row(f"{auc:.4f}", int(is_vehicle[np.argsort(-scores)[:21]].sum()))


def _run_command(*arguments: str) -> None:
    try:
        with redirect_stdout(None):
            main(arguments)
    except SystemExit as stop:
        if stop.code:
            raise


CASES = {
    "peers": partial(benchmark_peers, slice(2)),
    "other-scenes": partial(benchmark_peers, slice(2, None)),
    "faults": benchmark_faults,
    "targets": benchmark_targets,
    "anomalies": benchmark_anomalies,
    "tiled": benchmark_tiles,
    "global": benchmark_global_method,
    "large": benchmark_large_file,
}
