"""The model families in users' own files, which MEGALM_FAMILIES lists."""

import os
import runpy
from collections.abc import Iterable
from dataclasses import fields, replace

from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.models.families import VARIABLE, Families, Family
from megalm.plugins import interface
from megalm.plugins.load import as_user_error


def add_user_families(known: Families, files: Iterable[str]) -> None:
    for file in filter(None, files):
        with as_user_error(VARIABLE, file):
            given = runpy.run_path(os.path.expanduser(file)).get("FAMILY")
        if not isinstance(given, interface.Family):
            raise UserError(f"{VARIABLE} {file} must define FAMILY, as a megalm.Family.")
        if problem := _problem(given, known):
            raise UserError(f"{VARIABLE} {file}: {problem}.")
        known[given.name] = _family(given, known[given.like])


def _problem(given: interface.Family, known: Families) -> str | None:
    if given.like not in known:
        return f"there is no family {given.like!r} to be like. Use {', '.join(known)}"
    if given.name in known or given.model_type in [family.model_type for family in known.values()]:
        return f"megalm already has the name {given.name!r} or the model type {given.model_type!r}"
    names = [entry.name for entry in fields(ModelConfig)]
    if unknown := [name for name in (*given.preset, *given.keys) if name not in names]:
        return f"a model has no field {unknown[0]!r}. Use {', '.join(names)}"
    modules = known[given.like].tensors.modules
    if unknown := [name for name in given.modules if name not in modules]:
        return f"{given.like} has no module {unknown[0]!r}. Use {', '.join(modules)}"
    return None


def _family(given: interface.Family, like: Family) -> Family:
    return replace(
        like,
        model_type=given.model_type,
        architecture=given.architecture,
        preset={**like.preset, **given.preset},
        keys={name: key for name, key in {**like.keys, **given.keys}.items() if key},
        fixed={**like.fixed, **given.fixed},
        tensors=replace(like.tensors, modules={**like.tensors.modules, **given.modules}),
        with_experts=None,
        classifier=None,
        multimodal=None,
    )
