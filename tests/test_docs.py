import re
from pathlib import Path

import pytest

from dytag_dist.config import Config
from dytag_dist.models.registry import MODELS, model_class

ROOT = Path(__file__).parents[1]


def test_the_configuration_page_lists_exactly_the_keys():
    keys = set(Config.dotted_keys())
    keys = {key for key in keys if key.count(".") < 2}  # deeper ones are fields of a list's items
    keys -= {key.rpartition(".")[0] for key in keys}
    for name in MODELS:
        keys |= set(model_class(name).Settings.dotted_keys("model."))
    listed = re.findall(r"^\| `([\w.]+)` \|", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    assert set(listed) - set(MODELS) == keys


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings]
