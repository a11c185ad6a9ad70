"""Models on disk: safetensors for the numbers and JSON for the settings. Nothing is pickled."""

import json
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_model
from torch import nn
from torch.distributions import Distribution, Transform, biject_to
from torch.distributions.transforms import IndependentTransform

from sbi_vm.ddpm.config import DDPMConfig
from sbi_vm.ddpm.estimator import DiffusionEstimator
from sbi_vm.devices import device_of
from sbi_vm.errors import InputError
from sbi_vm.io.folders import staged
from sbi_vm.io.output import FORMAT_VERSION, check_format, save_tensors
from sbi_vm.io.products import MODEL
from sbi_vm.seeding import seeded

__all__ = ["load_estimator", "save_estimator", "support_transform"]


def support_transform(prior: Distribution | None) -> Transform:
    """A bijection from unbounded vectors onto the prior's support."""
    try:
        transform = biject_to(
            prior.support if prior is not None else torch.distributions.constraints.real
        )
    except NotImplementedError as error:
        raise ValueError(
            "DDPM needs a continuous prior with a `support` that torch's biject_to knows. Define "
            "one, or wrap the prior with sbi.utils.process_prior and give its bounds."
        ) from error
    return transform if transform.codomain.event_dim else IndependentTransform(transform, 1)


def _support_probe(estimator: DiffusionEstimator) -> torch.Tensor:
    """Two mapped points, by which a prior with another support is recognized."""
    size = len(estimator.theta_scaler.centre)
    points = torch.tensor([[-1.0], [2.0]]).expand(2, size).to(estimator.theta_scaler.centre)
    return estimator.transform(points)


def save_estimator(
    estimator: DiffusionEstimator, folder: str | Path, prior: Distribution | None = None
) -> None:
    description = {
        "format_version": FORMAT_VERSION,
        "sbi_vm_version": version("sbi-vm"),
        "config": estimator.config.model_dump(),
        "input_shape": list(estimator.input_shape),
        "condition_shape": list(estimator.condition_shape),
        "embedding_net": type(estimator.embedding).__name__,
        "prior_kind": str(getattr(prior, "kind", "")),
        "support_probe": _support_probe(estimator).tolist(),
    }
    with staged(folder, MODEL) as scratch:
        save_tensors(scratch / "model.safetensors", estimator.state_dict())
        (scratch / "model.json").write_text(json.dumps(description, indent=2), "utf-8")


def load_estimator(
    folder: str | Path, prior: Distribution | None, embedding_net: nn.Module | None
) -> DiffusionEstimator:
    folder = Path(folder)
    try:
        description = json.loads((folder / "model.json").read_text("utf-8"))
        check_format(description)
        if description["embedding_net"] != type(embedding_net or nn.Identity()).__name__:
            raise ValueError(f"it needs a {description['embedding_net']} as embedding_net")
        input_shape = torch.Size(description["input_shape"])
        if prior and (prior.batch_shape + prior.event_shape).numel() != input_shape.numel():
            raise ValueError(f"it needs a prior of {input_shape.numel()} parameters")
        # The weights' random start must not move the caller's own stream.
        with seeded(0):
            estimator = DiffusionEstimator(
                DDPMConfig(**description["config"]),
                input_shape,
                torch.Size(description["condition_shape"]),
                support_transform(prior),
                embedding_net,
            ).to(device_of(prior))
        if not torch.allclose(
            _support_probe(estimator).cpu(), torch.tensor(description["support_probe"])
        ):
            raise ValueError("it was trained on a prior with another support")
        load_model(estimator, folder / "model.safetensors")
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{folder}: cannot load the model: {error}.") from error
    return estimator.eval()
