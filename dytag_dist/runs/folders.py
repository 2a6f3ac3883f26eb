"""What the folders of runs, studies and comparisons share: a marker, a config, and names of their own."""

from typing import Any, ClassVar, Literal, get_args

from dytag_dist.config import Config, load_config, to_yaml, with_changes
from dytag_dist.errors import RunError
from dytag_dist.markers import read_marker
from dytag_dist.storage import Location

FolderKind = Literal["run", "study", "comparison"]


def folder_kind(location: Location) -> FolderKind | None:
    names = location.names()
    return next((kind for kind in get_args(FolderKind) if f"{kind}.json" in names), None)


class JobFolder:
    """Each `Location` attribute of a subclass is a file or folder that its job may overwrite."""

    kind: ClassVar[FolderKind]
    format_version: ClassVar[int]

    def __init__(self, url: str | Location) -> None:
        self.location = url if isinstance(url, Location) else Location(url)
        self.marker_file = self.location / f"{self.kind}.json"
        self.config_file = self.location / "config.yaml"

    def exists(self) -> bool:
        """Refuses a folder where the job would overwrite somebody's files."""
        names = self.location.names()
        if self.marker_file.name in names:
            self.marker()
            return self.config_file.name in names
        if taken := sorted(self._own_names() & set(names)):
            raise RunError(
                f"{self.location} is not a {self.kind}, but holds {taken[0]}; choose another run.dir"
            )
        return False

    def marker(self) -> dict[str, Any]:
        values = read_marker(self.marker_file, self.format_version, RunError)
        if values is None:
            raise RunError(f"{self.marker_file} is not a {self.kind}'s record; choose another run.dir")
        return values

    def write_marker(self, **values: Any) -> None:
        self.marker_file.write_json({"format_version": self.format_version, **values})

    def config(self) -> Config:
        found = folder_kind(self.location)
        if (found, self.kind) == ("study", "run"):
            raise RunError(f"{self.location} is a study; its winner's run is {self.location / 'best'}")
        if found != self.kind or not self.exists():
            raise RunError(f"there is no {self.kind} at {self.location}")
        config = load_config(self.config_file.url)
        # Format 1 had no such key, and gave no text a prefix.
        return (
            config if "prefix" in config.data.model_fields_set else with_changes(config, {"data.prefix": ""})
        )

    def write_config(self, config: Config) -> None:
        self.config_file.write_bytes(to_yaml(config).encode())

    def _own_names(self) -> set[str]:
        return {file.name for file in vars(self).values() if file is not self.location}
