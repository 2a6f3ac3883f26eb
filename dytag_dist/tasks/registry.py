"""Tasks by name."""

from dytag_dist.tasks.base import Task
from dytag_dist.tasks.classification import EdgeClassification
from dytag_dist.tasks.link_prediction import LinkPrediction
from dytag_dist.tasks.node_classification import NodeClassification

TASKS: dict[str, type[Task]] = {
    "link_prediction": LinkPrediction,
    "edge_classification": EdgeClassification,
    "node_classification": NodeClassification,
}
