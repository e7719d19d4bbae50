"""Datasets on Hugging Face, and the commit that a run keeps to."""

from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from canter.buffers.dataset_config import DatasetConfig, PartConfig, advise, is_hub_id
from canter.utils.errors import CanterError, require

Config = TypeVar("Config", bound=PartConfig)


def pinned(cfg: DatasetConfig) -> DatasetConfig:
    """A copy in which each Hugging Face dataset is held to today's commit. Downloads what is not cached."""
    mix = {name: _pinned(part, f"dataset.mix.{name}") for name, part in cfg.mix.items()}
    return replace(_pinned(cfg, "dataset"), mix=mix)


def _pinned(cfg: Config, prefix: str) -> Config:
    if cfg.path is None or not is_hub_id(cfg.path):
        return replace(cfg)
    try:
        commit = download(cfg.path, cfg.pin).name  # a snapshot's folder is named after its commit
    except CanterError as error:
        raise CanterError(advise(prefix, error)) from error
    return replace(cfg, pin=f"{cfg.path}@{commit}")


def download(name: str, pin: str | None) -> Path:
    """The folder of `owner/name[@revision]`. A pin counts only for the name that it was made for."""
    repository, _, revision = name.partition("@")
    pinned_name, _, commit = (pin or "").rpartition("@")
    revision = commit if pinned_name == name else revision
    hub = require("huggingface_hub", "data")
    try:
        return Path(hub.snapshot_download(repository, repo_type="dataset", revision=revision or None))
    except Exception as error:
        at = f" at commit {commit}" if pinned_name == name else ""
        raise CanterError(
            f"{name} is no path here, and Hugging Face did not give it{at}. Check dataset.path.\n{error}"
        ) from error
