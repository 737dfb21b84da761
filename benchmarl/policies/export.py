"""Exporting actors as ONNX or `torch.export` files, which run without this package."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchrl.data import Bounded, Categorical

from benchmarl.configuration.fields import is_folder_name
from benchmarl.errors import ConfigError, ExportError, require, suggest_nearest
from benchmarl.policies.actor import ACTION_MASK, Actor, Port
from benchmarl.policies.specs import TaskSpecs
from benchmarl.policies.traced_actor import set_deterministic
from benchmarl.storage.outputs import Output
from benchmarl.torch_internals import disable_distribution_validation
from benchmarl.utils import copy_to_device

FORMATS = ("onnx", "pt2")
DESCRIPTION_FILE = "policy.json"
# The version of the description's format. A file that states none has version 1. Other programs
# read the file, so raise this whenever an entry is removed or changes its meaning.
DESCRIPTION_VERSION = 1
# An export's outputs may differ from the actor's by this much, relative to the largest beyond 1.
TOLERANCE = 1e-5
# An export is verified at other batch sizes than the traced one, in case that was frozen into it.
TRACED_BATCH_SIZE = 3
VERIFIED_BATCH_SIZES = (1, 16)
VERIFIED_STEPS = 8

# Runs an exported model, with the arguments and results of `Actor.forward`.
Runner = Callable[..., Sequence[Tensor]]


def export_actors(
    actors: Mapping[str, Actor],
    specs: TaskSpecs,
    folder: Path,
    file_format: str,
    caveat: str | None = None,
) -> Path:
    """Write a model for each actor and their description, and return the description's path.

    Nothing is written unless every model agrees with its actor. A `caveat` joins each entry.
    """
    if (file_format := file_format.lower()) not in FORMATS:
        raise ConfigError(
            f"There is no format {file_format!r}. {suggest_nearest(file_format, FORMATS)}"
        )
    if file_format == "onnx":
        require({name: name for name in ("onnx", "onnxscript", "onnxruntime")}, "Export to ONNX")
    for group in actors:
        if not is_folder_name(group):
            raise ExportError(
                f"The group name {group!r} is not a valid file name. Rename it in the "
                "task's group_map."
            )
    output = Output(folder, DESCRIPTION_FILE, "choose another folder", _is_export_file)
    output.check(f"{group}.{file_format}" for group in actors)
    files, groups = {}, {}
    for group, actor in actors.items():
        actor, name = copy_to_device(actor, "cpu"), f"{group}.{file_format}"
        with torch.no_grad(), set_deterministic(deterministic=True):
            files[name], runner = _export_actor(actor, file_format)
            error = _verify(actor, runner)
        groups[group] = {"file": name, **_describe(actor, specs), "largest_error": error}
        if caveat is not None:
            groups[group]["warning"] = caveat
    description = {"format_version": DESCRIPTION_VERSION, "format": file_format, "groups": groups}
    output.write(files | {DESCRIPTION_FILE: _encode_json(description)})
    return output.path


def _encode_json(description: dict[str, Any]) -> bytes:
    return (json.dumps(description, indent=2, ensure_ascii=False) + "\n").encode()


def _is_export_file(path: Path) -> bool:
    """Return whether an earlier export wrote this file, so that a new one may replace it."""
    if path.name != DESCRIPTION_FILE and b"benchmarl.policies.actor.Actor" in path.read_bytes():
        return True  # The description may be that of a later export in the other format.
    text = path.with_name(DESCRIPTION_FILE).read_bytes()
    description = json.loads(text)
    groups = description["groups"]
    is_ours = (
        [key for key in description if key != "format_version"] == ["format", "groups"]
        and _encode_json(description) == text
        and all("largest_error" in group for group in groups.values())
    )
    return is_ours and path.name in (
        DESCRIPTION_FILE,
        *(group["file"] for group in groups.values()),
    )


def _get_outputs(actor: Actor) -> dict[str, Port]:
    """Return the ports of an actor's outputs, by their names in the exported model."""
    return {"action": actor.action, **{f"next_{port.name}": port for port in actor.state}}


def _export_actor(actor: Actor, file_format: str) -> tuple[bytes, Runner]:
    """Return the file's content, and a function that runs the model as read back from it."""
    example = _make_random_inputs(actor, TRACED_BATCH_SIZE, torch.Generator().manual_seed(0))
    example += actor.initial_state(TRACED_BATCH_SIZE)
    dynamic_shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in example),)
    try:
        with _quiet_exporters():
            program = torch.export.export(actor, tuple(example), dynamic_shapes=dynamic_shapes)
            source_files = _remove_stack_traces(program)
            content, runner = (
                _save_onnx(program, actor) if file_format == "onnx" else _save_pt2(program)
            )
    except Exception as error:  # A user's model can fail in any way.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ExportError(
            f"The policy of {actor.group} cannot be exported as {file_format} "
            f"({type(error).__name__}: {cause}). Its model must not branch on a tensor's values, "
            "or on the batch size."
        ) from error
    for path in sorted({*source_files, os.getcwd(), os.path.expanduser("~")}):
        if len(Path(path).parts) > 2 and os.fsencode(path) in content:
            raise ExportError(
                f"The export of {actor.group} is not written, since it would hold the path {path}. "
                "Remove any path from the messages of the model's assertions."
            )
    return content, runner


def _remove_stack_traces(program: torch.export.ExportedProgram) -> set[str]:
    """Remove the paths and source lines that torch attaches to operations. Return the paths."""
    traces = [
        node.meta.pop("stack_trace", None) or ""
        for module in program.graph_module.modules()  # Loops and branches have their own graphs.
        if isinstance(module, torch.fx.GraphModule)
        for node in module.graph.nodes
    ]
    return {path for trace in traces for path in re.findall(r'File "(.+)", line', trace)}


def _remove_metadata(message: Any) -> None:
    """Clear the debugging metadata from an ONNX message, and from all messages within it."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                _remove_metadata(inner)


def _save_pt2(program: torch.export.ExportedProgram) -> tuple[bytes, Runner]:
    program.example_inputs = None
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _save_onnx(program: torch.export.ExportedProgram, actor: Actor) -> tuple[bytes, Runner]:
    import onnxruntime

    names = [port.name for port in (*actor.inputs, *actor.state)]
    exported = torch.onnx.export(
        program, input_names=names, output_names=[*_get_outputs(actor)], verbose=False
    )
    assert exported is not None
    for value in (*exported.model.graph.inputs, *exported.model.graph.outputs):
        value.shape[0] = "batch"  # type: ignore[index]
    _remove_metadata(model := exported.model_proto)
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(*tensors: Tensor) -> list[Tensor]:
        inputs = {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=True)}
        return [torch.from_numpy(array) for array in session.run(None, inputs)]

    return content, run


@contextlib.contextmanager
def _quiet_exporters() -> Iterator[None]:
    """Silence the exporters' logs and warnings, and skip checks that cannot be traced."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with disable_distribution_validation(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _verify(actor: Actor, runner: Runner) -> float:
    """Return the largest difference between an actor and its export on random observations.

    Each side carries its own state for several steps, so that errors can accumulate.

    Raises:
        ExportError: If a difference exceeds `TOLERANCE`.
    """
    generator, largest = torch.Generator().manual_seed(1), 0.0
    for batch_size in VERIFIED_BATCH_SIZES:
        actor_state = export_state = actor.initial_state(batch_size)
        for _ in range(VERIFIED_STEPS):
            inputs = _make_random_inputs(actor, batch_size, generator)
            from_actor, from_export = actor(*inputs, *actor_state), runner(*inputs, *export_state)
            actor_state, export_state = list(from_actor[1:]), list(from_export[1:])
            outputs = zip(_get_outputs(actor), from_actor, from_export, strict=True)
            for name, expected, actual in outputs:
                error = math.inf
                if actual.shape == expected.shape:
                    error = (actual.double() - expected.double()).abs().max().item()
                if not error <= TOLERANCE * max(expected.double().abs().max().item(), 1):
                    raise ExportError(
                        f"The export of {actor.group} is not written: for a batch of "
                        f"{batch_size}, its {name} differs from the policy's by {error:.2g}. The "
                        "model must not draw random numbers, or keep a value outside its state."
                    )
                largest = max(largest, error)
    return largest


def _make_random_inputs(actor: Actor, batch_size: int, generator: torch.Generator) -> list[Tensor]:
    """Return a random tensor for each of the actor's inputs. Each agent has an allowed action."""
    tensors = []
    for port in actor.inputs:
        noise = torch.rand(batch_size, *port.shape, generator=generator)
        if port.path == (ACTION_MASK,):
            noise = (noise > 0.5) | (noise == noise.amax(-1, keepdim=True))
        elif port.dtype.is_floating_point:
            noise = 2 * noise - 1
        else:
            noise = (noise * (256 if port.dtype == torch.uint8 else 2)).floor()
        tensors.append(noise.to(port.dtype))
    return tensors


def _describe(actor: Actor, specs: TaskSpecs) -> dict[str, Any]:
    """Return an actor's entry in the description."""

    def describe_ports(named: Mapping[str, Port]) -> list[dict[str, Any]]:
        return [
            {"name": name, "shape": ["batch", *p.shape], "dtype": str(p.dtype).partition(".")[2]}
            for name, p in named.items()
        ]

    spec, action = actor.action_spec, dict[str, Any]()
    if isinstance(spec, Categorical):
        action["count"] = int(spec.space.n)
    elif isinstance(spec, Bounded):
        action |= {"low": spec.space.low.tolist(), "high": spec.space.high.tolist()}
    if actor.group in specs.spaces:
        encoding = specs.spaces[actor.group].actions
        action |= {"space": str(encoding.space), "choices": encoding.choices}
    return {
        "agents": actor.agents,
        "inputs": describe_ports({port.name: port for port in (*actor.inputs, *actor.state)}),
        "outputs": describe_ports(_get_outputs(actor)),
        "state": {port.name: f"next_{port.name}" for port in actor.state},
        "action": action,
    }
