"""Streams the dense tensors of a tree into a safetensors file, or a folder of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ckptfast.errors import UnsupportedTypeError, option
from ckptfast.format.nodes import Node
from ckptfast.format.walk import leaves
from ckptfast.reading.batches import stream
from ckptfast.reading.foreign.hub import CONFIG_NAME
from ckptfast.records import KeyPath, describe_keys, key_name
from ckptfast.reports import ConvertResult
from ckptfast.storage.base import Location
from ckptfast.storage.failures import clean_up
from ckptfast.tools.convert.conversion import Conversion, Output
from ckptfast.tools.display import value_text
from ckptfast.tools.weights.folder import (
    ADAPTER_CONFIG_NAME,
    ConfigFiles,
    ModelFolder,
    edit_config,
    read_config,
)
from ckptfast.tools.weights.layout import WeightsFile, is_storable, lay_out


def write(conversion: Conversion, tree: Node) -> ConvertResult:
    """Write the dense tensors of a tree as one safetensors file, or as a Hugging Face folder."""
    checkpoint, limit = conversion.checkpoint, conversion.settings.shard_bytes
    named = _flat_names(conversion, _dense_tensors(conversion, tree))
    ids = list(named.values())
    if repeats := len(ids) - len(set(ids)):
        conversion.notes.append(
            f"safetensors cannot tie tensors, so each is written under all of its names "
            f"({repeats} more {'copy' if repeats == 1 else 'copies'})."
        )
    files = lay_out(
        {name: checkpoint.tensors[id_] for name, id_ in named.items()},
        {**checkpoint.summary.metadata, **conversion.metadata},
        None if conversion.configs.is_adapter else limit,
    )
    with conversion.metered(ids) as meter:

        def fill(output: Output, file: WeightsFile) -> None:
            output.write(file.header)
            with closing(stream(checkpoint, map(named.__getitem__, file.starts), meter)) as pieces:
                for _, data in pieces:
                    output.write(data)
            output.finish()

        if limit is None:
            with conversion.output(files[0].size) as output:
                fill(output, files[0])
        else:
            model_folder = ModelFolder(conversion.target, files, conversion.configs)
            with _removed_on_failure(conversion), model_folder as folder:
                for number, file in enumerate(files):
                    fill(Output(folder.create(number), meter.timeout), file)
                    folder.finish(number)
                folder.commit()
            if not {CONFIG_NAME, ADAPTER_CONFIG_NAME} & set(conversion.target.children()):
                conversion.notes.append(f"For from_pretrained, add the model's {CONFIG_NAME}.")
    return conversion.result(ids, sum(file.size for file in files))


@contextmanager
def _removed_on_failure(conversion: Conversion) -> Iterator[None]:
    """Remove the target folder after a failure, if it is new and empty."""
    is_new = conversion.target.kind() is None
    try:
        yield
    except BaseException:
        if is_new:
            clean_up(conversion.target.remove, conversion.settings.timeout)
        raise


def read_configs(source: Location, dtype: str | None) -> ConfigFiles:
    """Return the config files of a Hugging Face folder, with ``dtype`` set in them if given."""
    names = source.children() if source.kind() == "folder" else []
    wanted = {CONFIG_NAME, "generation_config.json"}
    stems = "model", "pytorch_model", "diffusion_pytorch_model"
    if not any(name.startswith(stems) for name in names):
        wanted = {ADAPTER_CONFIG_NAME}
    files = {name: data for name in wanted & set(names) if (data := read_config(source / name))}
    if dtype and CONFIG_NAME in files and b"_diffusers_version" not in files[CONFIG_NAME]:
        files[CONFIG_NAME] = edit_config(files[CONFIG_NAME], {"dtype": dtype, "torch_dtype": None})
    return ConfigFiles(files)


def _dense_tensors(conversion: Conversion, tree: Node) -> dict[KeyPath, int]:
    """Return the tree's tensor ids by key path, and add all other leaves to ``left_out``.

    Raise if there is no tensor, or one that safetensors cannot hold.
    """
    entries = conversion.checkpoint.tensors
    tensors, unfit = {}, []
    for path, node in leaves(tree):
        if type(node) is list:
            tensors[path] = node[0]
            if not is_storable(entries[node[0]]):
                unfit.append(path)
        else:
            conversion.left_out.append(path)
    if unfit:
        raise UnsupportedTypeError(
            f"safetensors cannot hold {entries[tensors[unfit[0]]].dtype} tensors, such as "
            f"{describe_keys(unfit)}. Leave them out with {option('exclude')}, or convert to "
            "another format."
        )
    if not tensors:
        path, node = next(leaves(tree))
        raise UnsupportedTypeError(
            f"What is selected of {conversion.checkpoint.name} holds no dense tensor, and "
            f"safetensors holds nothing else: {key_name(path)!r} is {value_text(node, entries)}. "
            "Select a state_dict(), or save one."
        )._about(conversion.checkpoint.name)
    return tensors


def _flat_names(conversion: Conversion, tensors: dict[KeyPath, int]) -> dict[str, int]:
    """Return the tensor ids by dotted name, without the leading keys that all of them share."""
    levels = zip(*(path[:-1] for path in tensors), strict=False)
    shared = tuple(keys[0] for keys in itertools.takewhile(lambda k: len(set(k)) == 1, levels))
    if shared:
        conversion.notes.append(f"Names are relative to {key_name(shared)!r}.")
    prefix = conversion.settings.strip_prefix
    paths: dict[str, KeyPath] = {}
    stripped = False
    for path in tensors:
        name = ".".join(map(str, path[len(shared) :])) if path else "tensor"
        stripped |= name.startswith(prefix)
        name = name.removeprefix(prefix)
        if name == "__metadata__" or paths.setdefault(name, path) != path:
            raise UnsupportedTypeError(
                f"{key_name(path)!r} would be named {name!r} in safetensors, and that name is "
                f"taken. Leave it out with {option('exclude')}, or convert to another format."
            )
    if not stripped:
        raise ValueError(f"No name starts with {prefix!r}. The first is {next(iter(paths))!r}.")
    return {name: tensors[path] for name, path in paths.items()}
