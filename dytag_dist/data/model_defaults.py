"""The pooling and prompt that a text model was trained with, from its sentence-transformers files."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from dytag_dist.errors import ConfigError

# By both names that sentence-transformers has used for each.
_POOLINGS = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "lasttoken": "last",
}
_APPLIED_MODULES = ("Transformer", "Pooling", "Normalize")  # every vector is scaled anyway
# E5 has its prefix in its model card alone, which asks for this one where vectors serve as features.
_E5, _E5_PREFIX = re.compile(r"(^|[-_])e5-(small|base|large)(?!.*instruct)", re.I), "query: "


class ModelDefaults(BaseModel, frozen=True):
    pooling: str = "mean"
    prefix: str = ""
    unsupported: tuple[str, ...] = ()  # what it declares and the encoder cannot do


def read_defaults(name: str, revision: str | None = None) -> ModelDefaults:
    """`name` is a folder, or a hub model, of which only a few small files are fetched."""
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise ConfigError(f"there is no encoder folder at {name}")
    try:
        return _read_defaults(name, revision)
    except Exception as error:  # the hub client's failures and those of a damaged file share no class
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise ConfigError(
            f"cannot read which pooling and prompt the encoder {name} declares: {reason}; "
            "check its name, or set data.pooling and data.prefix"
        ) from error


def _read_defaults(name: str, revision: str | None) -> ModelDefaults:
    prefix = _E5_PREFIX if _E5.search(Path(name).name) else ""
    modules = _read_json(name, revision, "modules.json")
    if not modules:
        return ModelDefaults(prefix=prefix)
    prefix = _prompt(_read_json(name, revision, "config_sentence_transformers.json")) or prefix
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    unsupported = [f"a {kind} module" for kind in paths if kind not in _APPLIED_MODULES]
    config = _read_json(name, revision, f"{paths['Pooling']}/config.json") if "Pooling" in paths else {}
    if "Pooling" in paths and not config:
        raise FileNotFoundError(f"{paths['Pooling']}/config.json is missing")
    mode = _pooling_mode(config)
    if mode not in _POOLINGS:
        unsupported.append(f"{mode} pooling")
    if prefix and not config.get("include_prompt", True) and _POOLINGS.get(mode) != "last":
        unsupported.append("pooling that leaves out the prompt")
    if _read_json(name, revision, "sentence_bert_config.json").get("do_lower_case"):
        unsupported.append("lower-casing outside its tokenizer")
    return ModelDefaults(pooling=_POOLINGS.get(mode, "mean"), prefix=prefix, unsupported=tuple(unsupported))


def _pooling_mode(config: dict[str, Any]) -> str:
    flags = [key.removeprefix("pooling_mode_") for key in config if "pooling_mode_" in key and config[key]]
    modes = config.get("pooling_mode") or flags or "mean"
    return modes if isinstance(modes, str) else " and ".join(modes)


def _prompt(config: dict[str, Any]) -> str:
    """Its default prompt, else the one for documents. One for queries alone is a search instruction."""
    prompts = config.get("prompts") or {}
    names = (config.get("default_prompt_name"), "document", "passage", "corpus")
    return next((prompts[name] for name in names if prompts.get(name)), "")


def _read_json(name: str, revision: str | None, file: str) -> Any:
    """Empty where the model has no such file."""
    path = Path(name, file) if Path(name).is_dir() else _hub_file(name, revision, file)
    return json.loads(path.read_bytes()) if path and path.is_file() else {}


def _hub_file(name: str, revision: str | None, file: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        # Not every mirror says why. Offline, the cache may know the file as absent, or hold the whole model.
        response = getattr(error.__cause__, "response", None)
        is_known = any(try_to_load_from_cache(name, each, revision=revision) for each in (file, "README.md"))
        if not is_known and getattr(response, "status_code", None) != 404:
            raise ConnectionError("the hub does not answer, or refuses it") from None
    except errors.EntryNotFoundError:
        pass
    return None
