"""Puts a model into a Hugging Face folder, which opens as the old model or the new at any moment.

One file is the *entry*: the weights themselves, or the index of their shards. New shards take names
that the old model does not use, so replacing the entry switches all weights at once. If the config
changes too, it does the switching: for a moment, it names a spare entry. Only
Transformers can be told of one, so for PEFT and Diffusers the config is absent for that moment.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Any

from ckptfast.format.names import ROOT_NAME
from ckptfast.reading.foreign.hub import CONFIG_KEY, CONFIG_NAME, WEIGHTS_NAMES, check_encoding
from ckptfast.reading.foreign.views import BLOCK
from ckptfast.storage.base import Location, WriteHandle
from ckptfast.tools.weights.layout import WeightsFile

ADAPTER_CONFIG_NAME = "adapter_config.json"
_DIFFUSERS_STEM = "diffusion_pytorch_model"


@dataclass(frozen=True)
class ConfigFiles:
    """The small files that a model folder holds beside its weights, and its parameter count."""

    files: Mapping[str, bytes] = field(default_factory=dict)
    parameters: int | None = None

    @property
    def is_adapter(self) -> bool:
        """Whether these describe a PEFT adapter, which is one file: PEFT reads no index."""
        return ADAPTER_CONFIG_NAME in self.files


class ModelFolder:
    """Replaces the weights and configs in a Hugging Face folder, so that it always opens.

    Within its context, ``create``, fill and ``finish`` each file, and then call ``commit``.
    """

    def __init__(
        self, folder: Location, files: Sequence[WeightsFile], configs: ConfigFiles
    ) -> None:
        if folder.kind() == "file":
            raise ValueError(f"{folder} is a file. Give the path of a folder.")
        if (folder / ROOT_NAME).kind() == "file":
            raise ValueError(f"{folder} is a ckptfast checkpoint. Choose another folder.")
        self._folder, self._files, self._papers = folder, files, configs
        self._before = set(folder.children())
        self._config_name = ADAPTER_CONFIG_NAME if configs.is_adapter else CONFIG_NAME
        old = read_config(folder / self._config_name)
        self._config = configs.files.get(self._config_name, old)
        stem = "adapter_model" if configs.is_adapter else self._model_stem()
        self._ours = re.compile(
            rf"{stem}(-\d+)?-(\d{{5}}-of-\d{{5}}|spare)\.safetensors(\.index\.json)?"
        )
        self._single, self._index = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
        self._entry = self._single if len(files) == 1 else self._index
        self._handles: dict[int, WriteHandle] = {}
        self._stack = ExitStack()
        self._switching = False

        if self._config is not None and CONFIG_KEY.encode() in self._config:
            self._config = edit_config(self._config, {CONFIG_KEY: None})
        self._config_changes = old is not None and old != self._config
        self._has_config = old is not None
        self._spare = None
        if self._config_changes and stem == "model":
            [self._spare] = self._unused_names(stem, ["-spare" + self._entry.removeprefix(stem)])
        count = len(files)
        self.names = [self._spare or self._single]
        if count > 1:
            self.names = self._unused_names(
                stem, [f"-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
            )

    def _model_stem(self) -> str:
        """Return how the model's library begins the names of weight files.

        Raise if the folder holds other files that the library would load in place of the new ones.
        """
        if self._config is None:
            is_diffusers = any(name.startswith(_DIFFUSERS_STEM) for name in self._before)
        else:
            is_diffusers = b'"_diffusers_version"' in self._config
        rivals = [n for n in WEIGHTS_NAMES if is_diffusers and n.startswith(("model", "pytorch"))]
        if found := sorted(self._before.intersection([ADAPTER_CONFIG_NAME, *rivals])):
            raise ValueError(
                f"{self._folder} holds {found[0]}, so it would not open with just the new weights: "
                "an older adapter would be put on top of them, or older weights preferred. Nothing "
                "was written. Choose another folder, or move that file away."
            )
        return _DIFFUSERS_STEM if is_diffusers else "model"

    def _unused_names(self, stem: str, endings: list[str]) -> list[str]:
        """Return a file name for each ending, with a number after ``stem`` if a name is taken."""
        stems = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(1)))
        choices = ([start + ending for ending in endings] for start in stems)
        return next(names for names in choices if self._before.isdisjoint(names))

    def __enter__(self) -> ModelFolder:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        if len(self.names) > 1 and not self._switching:
            with suppress(OSError):
                for number in self._handles:
                    (self._folder / self.names[number]).remove()

    def create(self, number: int) -> WriteHandle:
        """Open the weight file with this number for writing. It is not visible until committed."""
        handle = (self._folder / self.names[number]).create(
            self._files[number].size, replace_link=True
        )
        self._handles[number] = self._stack.enter_context(handle)
        return handle

    def finish(self, number: int) -> None:
        """Commit a written shard, which is safe as no index lists it yet.

        A single file must wait.
        """
        if len(self.names) > 1:
            self._handles[number].commit()

    def commit(self) -> None:
        """Switch the folder to the new weights and configs, and then delete the old weights."""
        folder, config, handles = self._folder, self._config, self._handles
        self._switching = True
        if not self._has_config:
            self._publish_configs()
        elif self._config_changes and self._spare is None:
            (folder / self._config_name).remove()
            folder.sync()
        if len(handles) == 1:
            handles[0].commit()
        else:
            (folder / (self._spare or self._index)).publish(self._index_text())
        if self._spare is not None and config is not None:
            (folder / CONFIG_NAME).publish(edit_config(config, {CONFIG_KEY: self._spare}))
            _copy(folder / self._spare, folder / self._entry)
        # The other kind of entry goes before its shards. One file would hide an index.
        (folder / (self._index if len(handles) == 1 else self._single)).remove()
        folder.sync()
        if self._has_config:
            self._publish_configs()
        kept = {self._entry, *self.names} - {self._spare}
        for name in sorted({*self._before, self._spare or self._entry} - kept):
            if self._ours.fullmatch(name):
                (folder / name).remove()

    def _publish_configs(self) -> None:
        """Write the small files, each atomically, and the main config last."""
        for name, data in self._papers.files.items():
            if name != self._config_name:
                (self._folder / name).publish(data)
        if self._config is not None and (self._config_changes or not self._has_config):
            (self._folder / self._config_name).publish(self._config)

    def _index_text(self) -> bytes:
        """Return the JSON index that says which shard holds each tensor."""
        sizes = {"total_size": sum(file.size - len(file.header) for file in self._files)}
        if self._papers.parameters is not None:
            sizes["total_parameters"] = self._papers.parameters
        places = {
            key: name
            for name, file in zip(self.names, self._files, strict=True)
            for key in file.starts
        }
        return _text({"metadata": sizes, "weight_map": places})


def read_config(place: Location) -> bytes | None:
    """Return the bytes of a config file, or ``None`` if there is no such file."""
    if place.kind() != "file":
        return None
    with closing(place.open()) as handle:
        check_encoding(data := handle.read(0, handle.size), handle.name)
    return data


def edit_config(config: bytes, changes: Mapping[str, Any]) -> bytes:
    """Return a JSON config with ``changes`` applied. A value of ``None`` removes its key."""
    fields = {**json.loads(config), **changes}
    return _text({k: v for k, v in fields.items() if v is not None or k not in changes})


def _text(fields: dict[str, Any]) -> bytes:
    """Encode JSON as Transformers does in its folders: indented, with sorted keys."""
    return (json.dumps(fields, indent=2, sort_keys=True) + "\n").encode()


def _copy(source: Location, target: Location) -> None:
    """Copy a file a block at a time, replacing the target atomically."""
    with closing(source.open()) as old, target.create(old.size, replace_link=True) as new:
        for start in range(0, old.size, BLOCK):
            new.write(old.read(start, min(BLOCK, old.size - start)))
        new.commit()
