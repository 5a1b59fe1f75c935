"""A study's fluorescence files as one array, with each sample's blank and absorbance."""

import glob
import math
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray

from polyadic.checks import require_memory, validate_choice
from polyadic.fluorescence.corrections import ABSORBANCE_COORDS
from polyadic.fluorescence.grids import DIMS, interpolate_axis
from polyadic.io.atomic import replace_atomically
from polyadic.io.contents import FileArray
from polyadic.io.errors import translate_read_errors
from polyadic.io.export import escape_netcdf_names
from polyadic.io.files import TABLE_SUFFIXES, validate_input_path
from polyadic.io.formats.eem import (
    Export,
    Scan,
    detect_emission_rows,
    read_export,
    sort_wavelengths,
)
from polyadic.io.labelled import to_data_array
from polyadic.io.tables.template import read_similar_files
from polyadic.io.tables.text import fold_name, get_natural_key, normalize_label
from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels, format_items

#: The endings that an Aqualog gives the files of one sample, in a queue and in a manual export.
_AQUALOG_SUFFIX = re.compile(
    r"(?P<processed>PEM| - (Sample - Blank Waterfall Plot|Processed Graph.*))$"
    r"|(?P<sample>SEM| - Waterfall Plot Sample)$|(?P<blank>BEM| - Waterfall Plot Blank)$"
    r"|(?P<absorbance>ABS| - Abs Spectra Graphs)$",
    re.IGNORECASE,
)
_BLANK_NAME = re.compile(r"(?i:blanks?|blk)(?![a-z])|^(?i:mq|milli-?q|nano(pure)?)(?=[\W_\d]*$)")
_ROLE_WORD = re.compile(r"(?<![a-z])(blank|blk|abs|absorbance|uv|eem)(?![a-z])")
#: A spectrum with larger values is not an absorbance.
_MAX_ABSORBANCE = 10


class _Record(NamedTuple):
    """A scan, with the name of its sample and its role: a group name of `_AQUALOG_SUFFIX`."""

    file: Path
    name: str
    role: str
    scan: Scan

    @property
    def key(self) -> str:
        """The part of the name that a sample shares with its own blank and absorbance."""
        return _ROLE_WORD.sub("", fold_name(self.name)).strip(" _-.")


def read_eems(
    source: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    rows: str | None = None,
    blank_pattern: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> xarray.DataArray:
    """Read fluorescence excitation-emission matrices (EEMs), with their blanks and absorbance.

    It reads the text and spreadsheet exports of Cary Eclipse, Aqualog, FluoroMax, Hitachi, Jasco
    and Shimadzu instruments, and any matrix with wavelengths in its first row and column. Scans
    are interpolated linearly to the most common grid, with NaN outside their own range.

    Parameters
    ----------
    source : str, path-like or sequence of them
        Files, directory trees or glob patterns. If they hold only blanks, those are the samples.
    rows : {"emission", "excitation"}, optional
        What the rows of a matrix are. By default, its wavelengths and intensities decide.
    blank_pattern : str, optional
        A regular expression that is found in the name of a blank, or of its directory. By default,
        the word "blank" or "blk", or the name "MQ", "MilliQ" or "nano".
    decimal, encoding : str, optional
        The decimal mark and the text encoding, where they are ambiguous.

    Returns
    -------
    xarray.DataArray
        Uncorrected intensities by ``sample``, ``emission`` and ``excitation``, ascending. For
        `correct_eems`, the coordinate ``blank`` has each sample's own blank, or else the mean of
        those in its directory, and ``emission_absorbance`` and ``excitation_absorbance`` have the
        spectrum of the same name. Samples from several directories have ``directory``.

    Examples
    --------
    >>> path = getfixture("tmp_path") / "lake.csv"
    >>> _ = path.write_text(",400,450,500\\n300,1,2,3\\n310,4,5,6\\n")
    >>> dict(read_eems(path).sizes)
    {'sample': 1, 'emission': 3, 'excitation': 2}
    """
    validate_choice("rows", rows or "emission", DIMS[1:])
    try:
        pattern = re.compile(blank_pattern or _BLANK_NAME)
    except re.PatternError as error:
        raise ValueError(f"blank_pattern {blank_pattern!r} is invalid: {error}") from None
    files = list_eem_files(source)
    root = Path(os.path.commonpath([file.parent for file in files]))
    by_role: dict[str, list[_Record]] = defaultdict(list)
    for file, scans in _read_scans(files, rows, decimal, encoding):
        for scan in scans:
            record = _create_record(file.relative_to(root), scan, pattern)
            by_role[record.role].append(record)
    samples = by_role["sample"] or by_role["processed"] or by_role.pop("blank", [])
    if not samples:
        raise ValueError(
            f"there is no EEM in {format_items([file.name for file in files])}: a matrix needs "
            "wavelengths in nm in its first row and first column"
        )
    samples.sort(key=lambda r: (get_natural_key(r.name.casefold()), r.file))
    grid = _select_grid([record.scan for record in samples])
    shape = (len(samples), *map(len, grid))
    require_memory(16 * math.prod(shape), f"EEMs of shape {shape}", "read fewer files")
    coords: dict[str, Any] = dict(zip(DIMS, (_name_samples(samples), *grid), strict=True))
    if len({record.file.parent for record in samples}) > 1:
        coords["directory"] = ("sample", [record.file.parent.as_posix() for record in samples])
    blanks = _match_blanks(samples, by_role["blank"] if by_role["sample"] else [])
    if any(blanks):
        coords["blank"] = (DIMS, _average_scans(blanks, grid))
    spectra = _match_by_name(samples, by_role["absorbance"] if by_role["sample"] else [])
    if any(spectra):
        for name, dim, axis in zip(ABSORBANCE_COORDS, DIMS[1:], grid, strict=True):
            coords[name] = (("sample", dim), _average_scans(spectra, (axis,)))
    used = {record.file for group in (samples, *blanks, *spectra) for record in group}
    keys = {record.key for record in samples}
    used |= {r.file for r in by_role["processed"] if r.key in keys}
    used |= {r.file for r in by_role["absorbance"] if pattern.search(r.name)}
    if unused := [str(path) for file in files if (path := file.relative_to(root)) not in used]:
        warnings.warn(
            f"left out {format_items(unused)}: not a raw EEM, nor a sample's blank or absorbance",
            stacklevel=2,
        )
    values = np.array([_interpolate_scan(record.scan, grid) for record in samples])
    return xarray.DataArray(values, coords, DIMS, "fluorescence")


def read_absorbance(
    source: Any, names: Sequence[str], axes: Sequence[HostArray]
) -> list[HostArray]:
    """Return the spectra of the samples ``names`` on each of ``axes``, with NaN for one without."""
    records = [
        _create_record(file, scan, _BLANK_NAME)
        for file, scans in _read_scans(list_eem_files(source), None, None, None)
        for scan in scans
        if scan.values.ndim == 1
    ]
    samples = [
        _Record(Path(name), Path(name).name, "sample", Scan(None, axes[0], ())) for name in names
    ]
    spectra = _match_by_name(samples, [r for r in records if r.role == "absorbance"])
    return [_average_scans(spectra, (axis,)) for axis in axes]


def write_eems(eems: xarray.DataArray, path: Path) -> None:
    """Write EEMs and their metadata as NetCDF-3, which needs no HDF5 library."""
    labels = escape_netcdf_names(Labels.from_data(eems, eems.ndim))
    array = to_data_array(FileArray(eems.values, labels, "fluorescence", attrs=eems.attrs))
    with replace_atomically(path) as temporary_path:
        array.to_netcdf(temporary_path, engine="scipy")


def list_eem_files(source: Any) -> list[Path]:
    """Return the absolute paths that ``source`` of `read_eems` stands for."""
    files: list[Path] = []
    for item in source if isinstance(source, list | tuple) else [source]:
        matches = []
        if isinstance(item, str | os.PathLike) and not Path(item).expanduser().exists():
            matches = glob.glob(str(Path(item).expanduser()), recursive=True)  # noqa: PTH207
        for path in map(validate_input_path, matches or [item]):
            path = Path(os.path.abspath(path))  # noqa: PTH100 - a link's own name labels its sample
            if not path.is_dir():
                files.append(path)
            for directory, subdirectories, names in os.walk(path):
                subdirectories[:] = [n for n in subdirectories if not n.startswith((".", "__"))]
                names = [
                    n for n in names if n.lower().endswith(TABLE_SUFFIXES) and n[0] not in ".~"
                ]
                files += filter(Path.is_file, (Path(directory, name) for name in names))
    if not files:
        raise ValueError(f"{source} has no files ending in {', '.join(TABLE_SUFFIXES)}")
    return sorted(set(files), key=str)


def _read_scans(
    files: list[Path], rows: str | None, decimal: str | None, encoding: str | None
) -> Iterator[tuple[Path, list[Scan]]]:
    """Yield each file's scans, with emission as rows and ascending wavelengths."""
    read_file = partial(_read_file, decimal=decimal, encoding=encoding)
    groups = defaultdict(list)
    for file in files:  # Files of one type and size are likely to have one layout.
        groups[file.suffix, file.stat().st_size.bit_length()].append(file)
    for group in groups.values():
        first = read_file(group[0])
        others = read_similar_files(group[1:], first.template, read_file)
        for file, content in zip(group, (first, *others), strict=True):
            if not isinstance(content, Export):
                content = Export([first.scans[0]._replace(values=content)])
            scans = content.scans
            if scans and scans[0].values.ndim == 2 and not content.has_emission_rows:
                with translate_read_errors(file):
                    is_transposed = (
                        rows != "emission" if rows else not _has_emission_rows(file, scans[0])
                    )
                if is_transposed:
                    scans = [Scan(None, scans[0].values.T, scans[0].axes[::-1])]
            yield file, [*map(sort_wavelengths, scans)]


def _read_file(file: Path, decimal: str | None, encoding: str | None) -> Export:
    with translate_read_errors(file):
        return read_export(file, decimal, encoding)


def _has_emission_rows(file: Path, scan: Scan) -> bool:
    is_aqualog = _match_aqualog_suffix(file) and scan.axes[1][0] > scan.axes[1][-1]
    return bool(is_aqualog) or detect_emission_rows(scan)


def _match_aqualog_suffix(file: Path) -> re.Match[str] | None:
    match = _AQUALOG_SUFFIX.search(file.stem)
    is_word_ending = match and match[0].islower() and file.suffix.lower() != ".dat"
    return match if match and match.start() and not is_word_ending else None


def _create_record(file: Path, scan: Scan, blank_pattern: re.Pattern[str]) -> _Record:
    match = None if scan.name else _match_aqualog_suffix(file)
    stem = file.stem[: match.start()].rstrip("_- ") if match else file.stem
    name = scan.name or normalize_label(stem)
    if scan.values.ndim == 1:
        role = "other" if (scan.values > _MAX_ABSORBANCE).any() else "absorbance"
    elif match and match.lastgroup != "absorbance":
        role = str(match.lastgroup)
    else:
        role = "blank" if any(map(blank_pattern.search, (name, file.parent.name))) else "sample"
    return _Record(file, name, role, scan)


def _name_samples(samples: list[_Record]) -> list[str]:
    """Return distinct labels: a repeated name is qualified by its file."""
    counts = Counter(record.name for record in samples)
    qualified = [
        r.name
        if counts[r.name] == 1
        else ((r.file.with_suffix("") if r.scan.name else r.file.parent) / r.name).as_posix()
        for r in samples
    ]
    for name, count in Counter(qualified).items():
        if count > 1:
            files = [r.file for r, other in zip(samples, qualified, strict=True) if other == name]
            raise ValueError(f"{format_items(files)} hold the same sample; remove or rename one")
    return qualified


def _select_grid(scans: list[Scan]) -> tuple[HostArray, ...]:
    """Return the most common wavelengths of each mode; of several, the widest and coarsest."""
    grid = []
    for axes in zip(*(scan.axes for scan in scans), strict=True):
        counts = Counter(axis.tobytes() for axis in axes)
        grid.append(max(axes, key=lambda a: (counts[a.tobytes()], round(a[-1] - a[0]), -len(a))))
    return tuple(grid)


def _match_by_name(samples: list[_Record], records: list[_Record]) -> list[list[_Record]]:
    """Return each sample's records of the same name; of several, the nearest in the tree."""
    by_key = defaultdict(list)
    for record in records:
        by_key[record.key].append(record)
    # A record in another sample's directory belongs to that one.
    owners = {(sample.key, sample.file.parent) for sample in samples}
    return [
        _select_nearest(
            sample,
            [
                r
                for r in by_key[sample.key]
                if r.file.parent == sample.file.parent or (r.key, r.file.parent) not in owners
            ],
        )
        for sample in samples
    ]


def _match_blanks(samples: list[_Record], blanks: list[_Record]) -> list[list[_Record]]:
    """Return each sample's own blank, else its directory's, else those kept apart from samples."""
    matches = _match_by_name(samples, blanks)
    paired = {id(record) for match in matches for record in match}
    directories = {sample.file.parent: sample for sample in samples}
    shared = {}
    for directory, sample in directories.items():
        candidates = [
            blank
            for blank in blanks
            if id(blank) not in paired
            and (blank.file.parent == directory or blank.file.parent not in directories)
        ]
        shared[directory] = _select_nearest(sample, candidates)
    return [match or shared[s.file.parent] for s, match in zip(samples, matches, strict=True)]


def _select_nearest(sample: _Record, records: list[_Record]) -> list[_Record]:
    """Return the records in the sample's file, else its directory, else the most similar path."""
    parts = set(sample.file.parent.parts)
    scores = [
        (r.file == sample.file, r.file.parent == sample.file.parent, len(parts & {*r.file.parts}))
        for r in records
    ]
    best = max(scores, default=None)
    return [record for record, score in zip(records, scores, strict=True) if score == best]


def _interpolate_scan(scan: Scan, grid: tuple[HostArray, ...]) -> HostArray:
    values = scan.values
    for mode, (source, target) in enumerate(zip(scan.axes, grid, strict=True)):
        values = interpolate_axis(values, source, target, mode)
    return values


def _average_scans(groups: list[list[_Record]], grid: tuple[HostArray, ...]) -> HostArray:
    """Return the mean of each group's scans on ``grid``, or NaN for an empty group."""
    means: dict[tuple[int, ...], HostArray] = {(): np.full([*map(len, grid)], np.nan)}
    keys = [tuple(map(id, group)) for group in groups]
    for key, group in zip(keys, groups, strict=True):
        if key not in means:
            means[key] = np.mean([_interpolate_scan(r.scan, grid) for r in group], axis=0)
    return np.array([means[key] for key in keys])
