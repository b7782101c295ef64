"""Each public data set's credit, licence, default window and local directory."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pipelines.data.dataset import ReadOptions
from pipelines.data.dataset_builder import RawRecords
from pipelines.data.public import readers
from pipelines.errors import InputError


@dataclass(frozen=True)
class DatasetInfo:
    name: str
    description: str
    credit: str
    licence: str
    url: str
    """The URL of the publisher's archive, or of the directory that contains the files."""
    marker_glob: str
    """A glob for a file that identifies the data set's directory."""
    default_window: int
    reader: Callable[[Path, ReadOptions], RawRecords]
    labels: tuple[str, ...] = ()
    """Alternative prediction targets, which `ReadOptions.label` selects."""

    def find_directory(self, search_path: Path | None = None) -> Path | None:
        """Return the data set's directory at or directly under `search_path`, or None.

        Without `search_path`, search under FOGWARD_DATA and then in the user's cache.
        """
        if search_path is not None:
            candidates = [
                search_path.parent if search_path.is_file() else search_path,
                search_path / self.name,
            ]
            return next((path for path in candidates if any(path.glob(self.marker_glob))), None)
        data_root = os.environ.get("FOGWARD_DATA")
        directory = (
            self.find_directory(Path(data_root).expanduser() / self.name) if data_root else None
        )
        return directory or self.find_directory(get_cache_directory() / self.name)

    def read_records(self, search_path: Path | None, read_options: ReadOptions) -> RawRecords:
        directory = self.find_directory(search_path)
        if directory is None:
            location = (
                f"in {search_path}"
                if search_path
                else f"under FOGWARD_DATA or in {get_cache_directory()}"
            )
            raise InputError(f"the data set is not {location}. Run: fogward data fetch {self.name}")
        if read_options.window is None:
            read_options = read_options.model_copy(update={"window": self.default_window})
        try:
            return self.reader(directory, read_options)
        except (OSError, ValueError, LookupError) as error:
            raise InputError(
                f"the copy in {directory} is damaged or incomplete ({error}). "
                f"To replace it, run: fogward data fetch {self.name} --to {directory.parent}"
            ) from error


def get_cache_directory() -> Path:
    import pooch

    return Path(pooch.os_cache("fogward"))


_UCI_URL = "https://archive.ics.uci.edu/static/public"
_GITHUB_URL = "https://raw.githubusercontent.com"

PUBLIC_DATASETS = {
    dataset_info.name: dataset_info
    for dataset_info in [
        DatasetInfo(
            "hydraulic",
            "Pump leakage on a hydraulic test rig",
            "Helwig, Pignanelli and Schütze (ZeMA)",
            "CC BY 4.0",
            f"{_UCI_URL}/447/condition+monitoring+of+hydraulic+systems.zip",
            "profile.txt",
            60,
            readers.read_hydraulic,
            tuple(readers.HYDRAULIC_TASKS),
        ),
        DatasetInfo(
            "cwru",
            "Vibration of healthy and damaged bearings",
            "Case Western Reserve University Bearing Data Center",
            "none stated",
            "https://engineering.case.edu/sites/default/files/",
            "105.mat",
            2048,
            readers.read_cwru,
        ),
        DatasetInfo(
            "tep",
            "21 faults of the Tennessee Eastman process (simulated)",
            "Downs and Vogel; Russell, Chiang and Braatz (University of Illinois)",
            "permissive",
            f"{_GITHUB_URL}/camaramm/tennessee-eastman-profBraatz/0643318858ce7c87292bd59820b459e12a13d009/",
            "d00.dat",
            20,
            readers.read_tep,
        ),
        DatasetInfo(
            "steel-plates",
            "Seven kinds of surface defect in steel plates",
            "Buscema, Terzi and Tastle (Semeion)",
            "CC BY 4.0",
            f"{_UCI_URL}/198/steel+plates+faults.zip",
            "[Ff]aults.[cN]*",
            1,
            readers.read_steel_plates,
        ),
        DatasetInfo(
            "skab",
            "A water pump rig under seven kinds of disturbance",
            "Katser and Kozitsin",
            "GPL-3.0",
            f"{_GITHUB_URL}/waico/SKAB/b2c0d46c2971/data/",
            "valve1/0.csv",
            20,
            readers.read_skab,
        ),
        DatasetInfo(
            "fan-unbalance",
            "A fan with weights in three layouts, at 17 speeds",
            "Sampaio et al. (2019)",
            "CC BY 4.0",
            f"{_UCI_URL}/846/accelerometer.zip",
            "accelerometer.csv",
            128,
            readers.read_fan_unbalance,
        ),
    ]
}
