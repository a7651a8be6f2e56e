"""A model as ONNX with a dynamic batch, checked against the model itself."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import io
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchbucket._errors import ConfigError, Error
from torchbucket._util.versions import require_torch_for
from torchbucket.train.export._deployment import METADATA_KEY

_TOLERANCE = 1e-3  # of an output's largest magnitude


def export_onnx(model: nn.Module, example: tuple[Any, ...], text: str) -> bytes:
    """`example` is a batch of the model's arguments, and `text` goes into the metadata."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise ConfigError("ONNX needs some packages: pip install onnx onnxruntime onnxscript")
    require_torch_for("ONNX")
    if not example or not all(isinstance(part, Tensor) and part.ndim for part in example):
        raise ConfigError("for ONNX, the task's model_inputs must give tensors with a row a sample")
    model = copy_to_cpu(model).eval()

    def batch_of(size: int) -> tuple[Tensor, ...]:
        return tuple(part.cpu()[torch.arange(size) % len(part)] for part in example)

    try:
        with _quiet():
            batch = torch.export.Dim("batch")
            shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
            for part in (traced := batch_of(3)):  # a size of 1 would be taken for a constant
                shapes[part] = {0: batch}
            program = torch.onnx.export(
                model,
                traced,
                dynamo=True,
                dynamic_shapes=shapes.dynamic_shapes(model, traced),
                output_names=list(_outputs(model, traced)),
                verbose=False,
            )
        assert program
        program.model.metadata_props[METADATA_KEY] = text
        data: bytes = program.model_proto.SerializeToString()
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise Error(f"PyTorch cannot export this model to ONNX: {cause}") from error
    _require_equal(data, model, [batch_of(1), batch_of(max(5, min(len(example[0]), 16)))])
    return data


def copy_to_cpu(model: nn.Module) -> nn.Module:
    """A plain `deepcopy` would first make a second model on the device, which may not fit."""
    copies: dict[int, Any] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in (Tensor, nn.Parameter):  # other kinds know best how to be copied
            data = tensor.detach().to("cpu", copy=True)
            is_parameter = type(tensor) is nn.Parameter
            copies[id(tensor)] = nn.Parameter(data, tensor.requires_grad) if is_parameter else data
    return copy.deepcopy(model, copies).cpu()


@torch.no_grad()
def _outputs(model: nn.Module, inputs: tuple[Tensor, ...]) -> dict[str, Tensor]:
    output = model(*inputs)
    if isinstance(output, Mapping):
        return {str(name): value for name, value in output.items()}
    if isinstance(output, list | tuple):
        return {f"output_{number}": value for number, value in enumerate(output)}
    return {"output": output}


def _require_equal(data: bytes, model: nn.Module, batches: list[tuple[Tensor, ...]]) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    for inputs in batches:
        size = len(inputs[0])
        try:
            session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
            names = [argument.name for argument in session.get_inputs()]
            found = session.run(None, dict(zip(names, map(Tensor.numpy, inputs), strict=True)))
        except Exception as error:
            raise Error(f"the ONNX model fails on a batch of {size}: {error}") from error
        for (name, expected), array in zip(_outputs(model, inputs).items(), found, strict=True):
            expected, actual = expected.double(), torch.from_numpy(array).double()
            bound = _TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max())
            if actual.shape != expected.shape or not actual.allclose(expected, 0, bound + 1e-6):
                raise Error(f"the ONNX model's {name} differs from PyTorch's on a batch of {size}")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about its own insides, and prints whole graphs when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
