"""Reads and writes .pt2 files.

torch.export.load trusts its file: it unpickles what is not a plain tensor, loads compiled libraries,
and evaluates the text of sizes, guards and names. So an archive is screened first, from the same bytes
and by the same zip reader, and refused unless it has only plain tensors and a plain graph.
"""

from __future__ import annotations

import ast
import io
import json
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import PT2ArchiveReader, load_pt2

from secateur.errors import ModelError, UnsupportedError
from secateur.files import atomic_write
from secateur.frontends.torch.exported import quietly, reason
from secateur.frontends.torch.sizes import Formula

_GRAPH, _SAMPLES = "models/model.json", "data/sample_inputs/model.pt"
_TABLES = "data/weights/model_weights_config.json", "data/constants/model_constants_config.json"
_PAYLOAD = re.compile(r"(weight|tensor)_\d+")
_INERT = re.compile(rf"data/(weights|constants)/{_PAYLOAD.pattern}|extra/.*|\.data/\w+|archive_\w+|byteorder")
_TARGET = re.compile(
    r"torch\.ops\.\w+\.\w+\.\w+|torch\.ops\.higher_order\.\w+|torch\._?sym_\w+|math\.\w+|_operator\.\w+"
)
_NOT_ARITHMETIC = re.compile(r"_operator\.(attrgetter|call|itemgetter|methodcaller|_)|math\._")
#: The fields whose text becomes part of generated code.
_NAMES = ("name", "as_name", "parameter_name", "buffer_name", "tensor_constant_name", "user_input_name")
_SYMPY = re.compile(r"[A-Z][A-Za-z_0-9]*|[suz]u?f?\d+|ceiling|floor|true|false|oo|int_oo")


def read(source: Path | bytes) -> ExportedProgram:
    name = str(source) if isinstance(source, Path) else "the archive"
    try:
        content = source.read_bytes() if isinstance(source, Path) else source
    except OSError as error:
        raise ModelError(f"cannot read {name}: {error.strerror}") from error
    try:
        with quietly():
            with PT2ArchiveReader(io.BytesIO(content)) as archive:
                hazard = next(_hazards(archive), None)
            if hazard is None:
                return load_pt2(io.BytesIO(content)).exported_programs["model"]
    except Exception as error:  # PyTorch's errors have no other base in common.
        raise ModelError(
            f"{name} is not a file from torch.export.save that PyTorch can read: {reason(error)}"
        ) from error
    raise UnsupportedError(
        f"{name} is not loaded, because {hazard}, which could run any code. "
        "If you trust the file, pass torch.export.load(path) to secateur.load."
    )


def write(path: Path, exported: ExportedProgram) -> None:
    if path.suffix.lower() != ".pt2":
        raise ModelError(f"cannot write {path}: a model from PyTorch is saved as .pt2, or written back by `apply_to`")
    content = serialised(exported)  # PyTorch's writer cannot recover from a write that fails.
    try:
        with atomic_write(path) as file:
            file.write(content)
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror}") from error


def serialised(exported: ExportedProgram) -> bytes:
    try:
        with quietly():
            torch.export.save(exported, buffer := io.BytesIO())
    except Exception as error:
        raise ModelError(f"PyTorch cannot save the program: {reason(error)}") from error
    return buffer.getvalue()


def _hazards(archive: PT2ArchiveReader) -> Iterator[str]:
    members = archive.get_file_names()
    yield from (f"it holds {x!r}" for x in members if x not in (_GRAPH, _SAMPLES, *_TABLES) and not _INERT.fullmatch(x))
    for table in _TABLES:
        for name, entry in json.loads(archive.read_bytes(table))["config"].items():
            if entry["use_pickle"] or not _PAYLOAD.fullmatch(entry["path_name"]):
                yield f"{name!r} in it is a pickle"
    if samples := archive.read_bytes(_SAMPLES):
        try:
            torch.load(io.BytesIO(samples), weights_only=True)
        except pickle.UnpicklingError:
            yield "its example inputs are a pickle of more than tensors"
    for key, text in _strings(json.loads(archive.read_bytes(_GRAPH))):
        if not _is_plain(key, text):
            yield f"its graph has the {key} {text[:80]!r}"


def _strings(document: object) -> Iterator[tuple[str, str]]:
    """Every string in a JSON document, with the nearest key above it."""
    pending: list[tuple[str, Any]] = [("", document)]
    while pending:
        key, value = pending.pop()
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += ((key, item) for item in value)
        elif isinstance(value, str):
            yield key, value


def _is_plain(key: str, text: str) -> bool:
    match key:
        case "target" | "as_operator":
            return bool(_TARGET.fullmatch(text)) and not _NOT_ARITHMETIC.match(text)
        case "expr_str":
            return all(map(_is_sympy, ast.walk(ast.parse(text, mode="eval"))))
        case "guards_code":
            return _is_arithmetic(text)
        case "in_spec" | "out_spec":  # These would import a module by name.
            return not re.search(r"__enum__|default_factory|\\u00[0-7]", text)
    return (key not in _NAMES and key != "forward_arg_names") or bool(re.fullmatch(r"[\w.:@/ -]*", text))


def _is_sympy(node: ast.AST) -> bool:
    """Calls of SymPy's classes. They parse any string that they are given, so only names and numbers may be one."""
    if isinstance(node, ast.Name):
        return bool(_SYMPY.fullmatch(node.id))
    if isinstance(node, ast.Constant):
        return not isinstance(node.value, str | bytes) or bool(re.fullmatch(r"[suz]u?f?\d+|[-+.\de]+", str(node.value)))
    arithmetic = ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop
    return isinstance(node, (ast.Expression, ast.Call, ast.keyword, ast.Load, ast.Tuple, *arithmetic))


def _is_arithmetic(code: str) -> bool:
    code = re.sub(r"\bL(\['\w+'\]|\[\d+\]|\.[a-zA-Z]\w*)+\.(size|stride)\(\)\[\d+\]", "1", code)
    try:
        return not Formula(code).symbols
    except UnsupportedError:
        return False
