"""A split that is given by dates, as the shares of the stream that everything else goes by."""

import numpy as np

from dytag_dist.config import Config, with_changes
from dytag_dist.data.dataset import Dataset
from dytag_dist.data.manifest import Manifest
from dytag_dist.errors import ConfigError, DataError


def with_date_shares(config: Config, dataset: Dataset) -> Config:
    """Sets `split.train` and `split.validation` to cut just after the dates, where there are any."""
    split, manifest = config.split, dataset.manifest
    dates = {"train": split.train_until, "validation": split.validation_until}
    if not (given := {name: date for name, date in dates.items() if date is not None}):
        return config
    time = np.concatenate([shard["time"].to_numpy() for shard in dataset.scan("events", ["time"])])
    shares = {"train": split.train, "validation": split.validation}
    described = {name: f"split.{name}={share:g}" for name, share in shares.items()}
    for name, date in given.items():
        described[name] = f"split.{name}_until={date}"
        shares[name] = int(time.searchsorted(_read(date, described[name], manifest), "right")) / len(time)
        if shares[name] in (0, 1):
            first, last = map(manifest.time.show, (manifest.first_time, manifest.last_time))
            raise ConfigError(
                f"{described[name]} leaves no event {'after' if shares[name] else 'until then'}: "
                f"the dataset runs from {first} to {last}"
            )
    if shares["train"] >= shares["validation"]:
        advice = "set both split.train_until and split.validation_until" if len(given) < 2 else "move one"
        raise ConfigError(
            f"validation would have no events, since {described['validation']} ends it no later than "
            f"{described['train']} ends training; {advice}"
        )
    return with_changes(config, {f"split.{name}": share for name, share in shares.items()})


def _read(date: str, setting: str, manifest: Manifest) -> int | float:
    """As the importer reads the times of an append. Its libraries are loaded for this alone."""
    import pyarrow as pa

    from dytag_dist.ingest.appending import SpellingHistory
    from dytag_dist.ingest.database import scratch_database
    from dytag_dist.ingest.options import Spelling
    from dytag_dist.ingest.sources import open_parts
    from dytag_dist.ingest.staging import Field, Staged, define_macros
    from dytag_dist.ingest.times import read_times

    hints = SpellingHistory(manifest).hints("queries", Spelling())
    with scratch_database() as db:
        define_macros(db)
        try:
            parts = open_parts(db, pa.table({"time": [date]}), hints, ["time"])
            read_times(Staged("given", parts, {"time": Field("time", ["time"])}), Spelling(), manifest)
            time = db.value("SELECT min(time) FROM times")
        except DataError:
            time = None
    if time is None:
        example = manifest.time.show(manifest.last_time)
        raise ConfigError(f"{setting} is no time in this dataset's format; write it like {example}")
    return time
