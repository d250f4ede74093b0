"""Finding a checkpoint's folder, without torch."""

from pathlib import Path

from editbuild.errors import InputError, first_line
from editbuild.models.families import family_of
from editbuild.storage.files import change_stamp, digest
from editbuild.storage.reading import read_json

_LONGEST_TIMEOUT = 2**31 // 1000  # seconds; the HTTP client overflows on a longer one
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
_BESIDE_THE_WEIGHTS = (
    "config.json",
    "*_config.json",
    "*token*",
    "vocab*",
    "merges*",
    "*.jinja",
    "chat_template.json",
    "additional_chat_templates/*",
)


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import constants, errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT)
    (disable_progress_bars if patterns == _SMALL_FILES else enable_progress_bars)()
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except errors.GatedRepoError as error:
        raise InputError(f"model {model} is gated: accept its licence on the Hub, then `hf auth login`") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"model {model} has no revision '{revision}'") from error
    except Exception as error:  # the Hub's client raises its HTTP library's errors as well as its own
        raise InputError(f"model {model} is not a local folder and cannot be fetched: {first_line(error)}") from error


def locate(model: str, revision: str | None = None, weights: bool = True) -> Path:
    """The local folder of a supported model. Weights are fetched only after the config has been accepted."""
    local = Path(model).is_absolute() or Path(model).exists()
    folder = Path(model).resolve() if local else _download(model, revision, _SMALL_FILES)
    if not (folder / "config.json").is_file():
        raise InputError(f"model {model}: no such checkpoint folder (it needs a config.json)")
    config = read_json(folder / "config.json")
    if not isinstance(config, dict) or not isinstance(config.get("text_config") or {}, dict):
        raise InputError(f"{folder / 'config.json'}: not a model config")
    family_of(config)
    if weights and not local and not all(file.is_file() for file in weight_files(folder)):
        _download(model, revision, ["model*.safetensors"])
    return folder


def weight_files(folder: Path) -> list[Path]:
    """A checkpoint's safetensors files."""
    index = folder / "model.safetensors.index.json"
    if not index.is_file() or (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    try:
        return [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index}: no usable weight_map") from error


def stamp(folder: Path) -> str:
    """Changes whenever a file of the checkpoint does."""
    files: set[Path] = set()
    for pattern in _BESIDE_THE_WEIGHTS:
        files.update(folder.glob(pattern))
    return digest([change_stamp(file) for file in sorted(files | set(weight_files(folder))) if file.is_file()])
