"""Networks' weights, from the Hugging Face hub, a folder or a user's module. Nothing is ever unpickled."""

import copy
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

WEIGHTS_FILE, CONFIG_FILE = "model.safetensors", "config.json"

# What torchvision's classifiers and most other networks were trained with.
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "interpolation": "bilinear"}


@dataclass(frozen=True)
class AbsentModule:
    """What a model file holds in place of a user's own module."""

    fingerprint: str


type Source = str | os.PathLike[str] | nn.Module | AbsentModule


class Weights:
    """A private network that nobody trains, with the preprocessing that it expects."""

    def __init__(self, module: nn.Module) -> None:
        self.fingerprint = fingerprint(module)
        self.mean, self.std, self.interpolation = _preprocessing(module)
        self.module = module.eval()
        self._placed: dict[tuple[torch.device, torch.memory_format], nn.Module] = {}

    def on(self, device: torch.device, layout: torch.memory_format) -> nn.Module:
        """The network in float32 and in this layout. Its tensors are shared; its layers are the caller's."""

        def place(tensor: Tensor) -> Tensor:
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            return tensor.to(
                device, dtype, memory_format=layout if tensor.ndim == 4 else torch.preserve_format
            )

        if (key := (device, layout)) not in self._placed:
            self._placed[key] = _copy(self.module, place)
        return _copy(self._placed[key], lambda tensor: tensor)


def open_weights(source: Source) -> Weights:
    """A snapshot of a module, or the network of a timm name, a hub repository or a folder."""
    if isinstance(source, AbsentModule):
        raise ValueError(
            "the backbone is a module, which a file cannot hold: use load(path, backbone=module)"
        )
    if isinstance(source, nn.Module):
        return Weights(_copy(source, torch.clone))
    name = os.fspath(source)
    folder = Path(name.removeprefix("local-dir:")).expanduser()
    if not (
        isinstance(source, os.PathLike) or name.startswith(("local-dir:", "/", ".", "~")) or folder.is_dir()
    ):
        return _from_hub(name.removeprefix("hf-hub:"))
    files = [folder / CONFIG_FILE, folder / WEIGHTS_FILE]
    if missing := [file.name for file in files if not file.is_file()]:
        raise ValueError(
            f"there is no {' and no '.join(missing)} in {folder}; fill it by "
            f"`hf download timm/NAME {CONFIG_FILE} {WEIGHTS_FILE} --local-dir FOLDER`"
        )
    return _from_folder(folder.resolve(), *((file.stat().st_mtime_ns, file.stat().st_size) for file in files))


def fingerprint(module: nn.Module) -> str:
    """A SHA-256 digest of the weights and their preprocessing, the same on any device."""
    digest = hashlib.sha256(repr(_preprocessing(module)).encode())
    for name, tensor in sorted(module.state_dict().items()):
        if isinstance(tensor, Tensor):
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _preprocessing(module: nn.Module) -> tuple[list[float], list[float], str]:
    config: dict[str, Any] = _IMAGENET | getattr(module, "pretrained_cfg", {})
    interpolation = "bicubic" if config["interpolation"] == "bicubic" else "bilinear"
    return list(map(float, config["mean"])), list(map(float, config["std"])), interpolation


@torch.inference_mode(False)  # the copy outlives its first caller's mode
def _copy(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    # `weight_norm` and pruning leave plain tensors with a history, which `deepcopy` refuses.
    plain = [value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor)]
    converted: dict[int, Any] = {id(each): convert(each.detach()) for each in (*module.buffers(), *plain)}
    for parameter in module.parameters():
        converted[id(parameter)] = nn.Parameter(convert(parameter.detach()), requires_grad=False)
    return copy.deepcopy(module, converted)


@lru_cache(maxsize=2)
def _from_folder(folder: Path, *versions: tuple[int, int]) -> Weights:
    """`versions` only keys the cache, so that files that were replaced are read again."""
    return _create(f"local-dir:{folder}", folder / WEIGHTS_FILE)


@lru_cache(maxsize=2)
def _from_hub(name: str) -> Weights:
    import timm

    if timm.is_model(own := name.removeprefix("timm/")) and "@" not in name:
        tags = timm.list_pretrained(f"{own.partition('.')[0]}.*")
        config = timm.models.get_pretrained_cfg(own) if own in tags or "." not in own else None
        if config is None or not config.hf_hub_id:
            raise ValueError(
                f"timm has no weights for {own!r} on the hub; it has {', '.join(tags) or 'none'}"
            )
        return _create(own, _download(config.hf_hub_id, _safe_name(config.hf_hub_filename or "")))
    if "/" not in name:
        raise ValueError(
            f"backbone {name!r} is neither a folder nor a timm name such as 'resnet18.a1_in1k'; "
            "`timm.list_pretrained()` lists the names"
        )
    return _create(f"hf-hub:{name}", _download(name, WEIGHTS_FILE))


def _safe_name(file: str) -> str:
    """The safetensors file that lies beside the one that timm names."""
    if file.endswith(".safetensors"):
        return file
    return "open_clip_model.safetensors" if file.startswith("open_clip") else WEIGHTS_FILE


def _download(name: str, file: str) -> Path:
    import huggingface_hub

    repository, _, revision = name.partition("@")
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision or None))
    except Exception as error:  # the client's errors share no base class
        raise ValueError(
            f"cannot get {file} of {name!r} from the Hugging Face hub ({type(error).__name__}). "
            f"Check the name and the connection; or run `hf download {repository} --local-dir FOLDER` "
            "on a machine that reaches the hub, and give FOLDER as the backbone"
        ) from error


@torch.inference_mode(False)
def _create(name: str, file: Path) -> Weights:
    import timm

    # Left to itself, timm would fall back on pickled weights.
    only_this_file = {"file": str(file), "source": "", "state_dict": None, "custom_load": False}
    options = {"pretrained": True, "pretrained_cfg_overlay": only_this_file}
    try:
        with torch.random.fork_rng(devices=[]):  # layers draw weights before they are overwritten
            try:
                return Weights(timm.create_model(name, dynamic_img_size=True, **options))
            except TypeError:  # only transformers know this option
                return Weights(timm.create_model(name, **options))
    except (safetensors.SafetensorError, OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"timm cannot build {name} from {file}: {error}") from error
