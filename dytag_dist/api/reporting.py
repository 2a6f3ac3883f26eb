"""One HTML page for a run, a study or a comparison."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dytag_dist.errors import ConfigError, DataError, RunError, StorageError
from dytag_dist.experiments.comparing.results import ComparisonFolder
from dytag_dist.experiments.reporting.page import Page, PageSection
from dytag_dist.experiments.tuning.folder import StudyFolder
from dytag_dist.runs.folders import folder_kind
from dytag_dist.runs.run_folder import RunFolder
from dytag_dist.storage import Location

logger = logging.getLogger(__name__)

_INSIDE = "Inside the model"


def report(
    folder: str | Path,
    out: str | Path | None = None,
    changes: Mapping[str, Any] | None = None,
    *,
    formats: Sequence[str] = (),
    inspect: bool = True,
) -> str:
    """Writes `report.html` and `figures/` to `out`, or else beside the results. Returns the page's URL.

    With `inspect`, a run's model is loaded and run on some events; `changes` say where its dataset is now.
    """
    location = Location(folder)
    page = _page(location, changes or {}, inspect)
    return page.write(Location(out) if out else location, formats).url


def _page(location: Location, changes: Mapping[str, Any], inspect: bool) -> Page:
    """Each kind imports only what it needs, so a comparison's page does without torch."""
    if (kind := folder_kind(location)) is None:
        raise RunError(f"there is no run, study or comparison at {location}")
    if changes and kind != "run":
        raise ConfigError(f"KEY=VALUE says where a run's model is to run, and {location} is not a run")
    if kind == "comparison":
        from dytag_dist.experiments.reporting.comparison_page import comparison_page

        return comparison_page(ComparisonFolder(location))
    if kind == "study":
        from dytag_dist.experiments.reporting.study_page import study_page

        return study_page(StudyFolder(location))
    from dytag_dist.experiments.reporting.run_page import run_page

    run = RunFolder(location)
    return run_page(run, *_from_model(run, changes) if inspect else ())


def _from_model(run: RunFolder, changes: Mapping[str, Any]) -> list[PageSection]:
    """A run is often read where its dataset is not, and the rest of the page does not need that."""
    from dytag_dist.api.console import console
    from dytag_dist.experiments.reporting.examples import example_section
    from dytag_dist.experiments.reporting.inspection import inspect_model
    from dytag_dist.experiments.reporting.model_charts import model_charts
    from dytag_dist.runs.checkpoints import best_checkpoint
    from dytag_dist.runs.resolving import for_evaluation

    try:
        config = for_evaluation(run, changes)
        with console() as control:
            examples = example_section(config, best_checkpoint(run), control)
            found = inspect_model(config, best_checkpoint(run), control)
    except (ConfigError, DataError, RunError, StorageError) as error:
        if changes:
            raise
        logger.warning("the report leaves out the model's inner workings: %s", error)
        return [PageSection(_INSIDE, note=f"Left out, since the model could not be run: {error}")]
    return [examples, PageSection(_INSIDE, charts=model_charts(found) if found else [])]
