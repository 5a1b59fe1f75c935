"""A run that writes foreground masks. The checkpoint is saved after them, so the two agree."""

from collections.abc import Callable
from pathlib import Path

from polyadic.io.mask_output import open_mask_writer
from polyadic.kernels.threads import single_blas_thread
from polyadic.service.loop import TrackingLoop
from polyadic.stream.foreground import MaskSequence
from polyadic.stream.step import Step


class _NoMasksError(Exception):
    """Discards the masks of a run that was stopped early, or that had no frame."""


def track_foreground(
    loop: TrackingLoop,
    track_source: Callable[[TrackingLoop], None],
    path: Path,
    frame_rate: float,
    frame_count: int | None,
) -> None:
    """Run ``loop``, and write a mask for each frame that it tracks.

    A file, which has ``frame_count`` frames, is tracked completely or changes neither ``path`` nor
    the checkpoint. Live input cannot be read again, so its masks are kept after an error too.
    """
    if loop.tracker.slices and path.exists():
        raise ValueError(
            f"{path} exists, and a resumed run has masks only for its new frames; give "
            "--foreground a new name"
        )
    masks, mask_count, error = MaskSequence(), 0, None

    def write_step(step: Step, is_correction: bool) -> None:
        nonlocal mask_count
        if is_correction:
            loop.warn(f"slice {step.index} corrects the past, so it gets no mask in {path}")
        for mask in () if is_correction else masks.add_step(step):
            write_mask(mask)
            mask_count += 1

    loop.on_step, loop.is_save_deferred = write_step, True
    try:
        with open_mask_writer(path, frame_rate) as write_mask, single_blas_thread:
            try:
                loop.run(track_source)
            except (ValueError, TypeError, OSError) as caught:
                if not (loop.is_live and mask_count):
                    raise
                error = caught
            for mask in masks.finish(loop.tracker):
                write_mask(mask)
                mask_count += 1
            is_partial = frame_count is not None and mask_count < frame_count
            if is_partial and not loop.stop_event.is_set():
                raise ValueError(
                    f"{loop.checkpoint} already contains frames of this input, which would get no "
                    "mask; name a new checkpoint"
                )
            if is_partial or not mask_count:
                raise _NoMasksError
    except _NoMasksError:
        return
    loop.mask_count, loop.is_save_deferred = mask_count, False
    loop.save()
    if error:
        raise error
