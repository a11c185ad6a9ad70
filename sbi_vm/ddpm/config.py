"""Settings of the network, its training and its sampler."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

__all__ = ["PRESETS", "DDPMConfig", "Sampler"]

Sampler = Literal["deterministic", "ancestral"]


class DDPMConfig(BaseModel):
    """The defaults are meant for any simulator.

    Attributes:
        recipe: "residual" diffuses what is left of θ after a learned mean and scale, predicts v
            on a cosine schedule, and trains with SOAP at a falling rate. "paper" predicts the
            noise of θ itself on 200 linear steps, and trains with Adam at a constant rate.
        width, depth: of the denoiser.
        encoder_depth: of the network that reads x, once for all draws and steps.
        epochs: by default, as many as give a few thousand steps.
        sampling_steps: by default 20 for the deterministic sampler and 200 for the ancestral.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    recipe: Literal["residual", "paper"] = "residual"
    width: PositiveInt = 64
    depth: PositiveInt = 4
    encoder_depth: PositiveInt = 3
    batch_size: PositiveInt = 1024
    learning_rate: PositiveFloat = 1e-2
    epochs: PositiveInt | None = None
    sampler: Sampler = "deterministic"
    sampling_steps: PositiveInt | None = None


PRESETS = {
    "default": DDPMConfig(),
    # Table 4 of the amplitude paper, which leaves the batch size and the encoder's depth open.
    "paper": DDPMConfig(
        recipe="paper",
        width=320,
        depth=4,
        encoder_depth=2,
        batch_size=512,
        learning_rate=2e-4,
        epochs=400,
        sampler="ancestral",
    ),
}
