"""Imports of small files, read back in the user's own terms."""

from itertools import count

from dytag_dist.api.datasets import import_dataset


class Importer:
    def __init__(self, folder):
        self.folder = folder
        self._numbers = count()

    def file(self, content, name="events.csv"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def result(self, source, name="events.csv", **options):
        """`source` is a file's content, or anything that `import_dataset` takes except a string."""
        source = self.file(source, name) if isinstance(source, str | bytes) else source
        return import_dataset(source, self.folder / f"dataset{next(self._numbers)}", **options)

    def __call__(self, source, name="events.csv", **options):
        return self.result(source, name, **options).dataset

    def append(self, dataset, content, **options):
        return import_dataset(
            self.file(content, "more.csv"), dataset.location.url, append=True, **options
        ).dataset


def column(dataset, table, name):
    return dataset.read(table)[name].to_pylist()


def events(dataset):
    """(src, dst, time, text, label) for each event."""
    ids, texts = column(dataset, "nodes", "id"), [None, *column(dataset, "texts", "text")]
    classes = [*dataset.manifest.classes, None]
    return [
        (ids[row["src"]], ids[row["dst"]], row["time"], texts[row["text"]], classes[row["label"]])
        for row in dataset.read("events").to_pylist()
    ]


def node_texts(dataset):
    texts = [None, *column(dataset, "texts", "text")]
    return {(row["side"], row["id"]): texts[row["text"]] for row in dataset.read("nodes").to_pylist()}


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
