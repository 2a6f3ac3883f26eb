import ast
from collections import Counter
from pathlib import Path

import dytag_dist

FILES = sorted(Path(dytag_dist.__file__).parent.rglob("*.py"))


def test_a_public_class_name_means_one_thing():
    tops = (node for file in FILES for node in ast.parse(file.read_text()).body)
    names = Counter(node.name for node in tops if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_a_folder_can_be_taken_in_at_a_glance():
    sizes = Counter(file.parent.name for file in FILES)
    assert {name for name, size in sizes.items() if size > 16} <= {"models", "cli"}
