"""Models by name."""

import pkgutil
import sys
from pathlib import Path

from dytag_dist.config.training import ModelConfig
from dytag_dist.errors import ConfigError
from dytag_dist.models.base import Model, ModelSettings, ModelShape

MODELS = {
    "moment_pair": "dytag_dist.models.moment_pair:MoMentPair",
    "moment": "dytag_dist.models.moment:MoMent",
    "mpfa": "dytag_dist.models.mpfa:MPFA",
    "tgn": "dytag_dist.models.tgn:TGN",
    "jodie": "dytag_dist.models.jodie:JODIE",
    "dyrep": "dytag_dist.models.dyrep:DyRep",
    "tgat": "dytag_dist.models.tgat:TGAT",
    "cawn": "dytag_dist.models.cawn:CAWN",
    "tcl": "dytag_dist.models.tcl:TCL",
    "graphmixer": "dytag_dist.models.graphmixer:GraphMixer",
    "dygformer": "dytag_dist.models.dygformer:DyGFormer",
    "tpnet": "dytag_dist.models.tpnet:TPNet",
    "edgebank": "dytag_dist.models.edgebank:EdgeBank",
    "gat_t": "dytag_dist.models.gat_t:GATt",
    "graphsage_t": "dytag_dist.models.graphsage_t:GraphSAGEt",
    "lkd4dytag": "dytag_dist.models.lkd4dytag:LKD4DyTAG",
    "gat": "dytag_dist.models.gat:GAT",
    "graphsage": "dytag_dist.models.graphsage:GraphSAGE",
    "ctdne": "dytag_dist.models.ctdne:CTDNE",
}


def model_class(name: str) -> type[Model]:
    """A built-in model, or the class that `module:Class` names."""
    if name not in MODELS and ":" not in name:
        raise ConfigError(f"unknown model {name!r}; choose from {', '.join(MODELS)}, or give module:Class")
    if name not in MODELS and str(Path.cwd()) not in sys.path:  # an installed command does not look there
        sys.path.append(str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(MODELS.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"cannot load the model {name}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Model)):
        raise ConfigError(f"{name} is not a subclass of dytag_dist.models.base.Model")
    return found


def model_settings(config: ModelConfig) -> ModelSettings:
    return model_class(config.name).Settings.parse(config.model_extra or {}, prefix="model.")


def build_model(config: ModelConfig, shape: ModelShape) -> Model:
    return model_class(config.name)(model_settings(config), shape)
