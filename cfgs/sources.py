"""A Hydra config source that reads YAML files as editors save them.

Hydra's own misses a `# @package` line that follows a byte order mark or a `---`, and has no limit on aliases.
"""

import io
import json
import re
from pathlib import Path

import yaml
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from canter.utils.errors import CanterError
from canter.utils.yaml_limits import read_limited

SCHEME = "yaml"


class YamlFolder(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return SCHEME

    def load_config(self, config_path: str) -> ConfigResult:
        if not self.is_config(config_path):
            raise ConfigLoadError(f"Config not found: {self._file(config_path)}")
        path = self._file(config_path)
        try:
            data = read_limited(path)
            text = data.decode(json.detect_encoding(data))
            config = OmegaConf.load(io.StringIO(text))
        except yaml.YAMLError as error:
            raise CanterError(f"{path} is not valid YAML: {error}") from None
        return ConfigResult(self.provider, self.full_path(), config, {"package": _package(text)})

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        paths = [path for path in Path(self.path, config_path).iterdir() if path.name != "__pycache__"]
        groups = {path.name for path in paths if path.is_dir() and results_filter != ObjectType.CONFIG}
        files = {path.stem for path in paths if path.suffix == ".yaml" and results_filter != ObjectType.GROUP}
        return sorted(groups | files)

    def _file(self, config_path: str) -> Path:
        return Path(self.path, f"{config_path.removesuffix('.yaml')}.yaml")


def _package(text: str) -> str | None:
    """From a `# @package` line among the comments that open the file."""
    for line in map(str.strip, text.splitlines()):
        if found := re.match(r"#\s*@package\s+(\S+)", line):
            return found[1]
        if line and not line.startswith(("#", "---")):
            break
    return None


class CanterConfigs(SearchPathPlugin):
    """Reads `cfgs/` with that source, since users add files there too. Other Hydra applications are left alone."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if any(each.path == "pkg://canter.cfgs" for each in search_path.get_path()):
            search_path.prepend("canter", f"{SCHEME}://{Path(__file__).parent}", SearchPathQuery("main"))


def register_sources() -> None:
    Plugins.instance().register(YamlFolder)
    Plugins.instance().register(CanterConfigs)


def with_search_path(overrides: list[str], config_dir: str | None, search_path: list[str]) -> list[str]:
    """`overrides`, and one more that makes Hydra read `--config-dir` and `hydra.searchpath` with that source."""
    if config_dir is not None:
        if not Path(config_dir).is_dir():
            raise CanterError(f"--config-dir names {config_dir}, which is not a folder.")
        search_path = [str(Path(config_dir).resolve()), *search_path]
    folders = [entry.removeprefix("file://") for entry in search_path]
    entries = [entry if "://" in entry else f"{SCHEME}://{entry}" for entry in folders]
    return (
        [*overrides, f"hydra.searchpath={json.dumps(entries, ensure_ascii=False)}"] if entries else overrides
    )
