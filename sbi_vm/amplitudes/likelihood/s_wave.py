"""Fitting an interfering S wave, and subtracting it with its errors."""

from dataclasses import replace

import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihood.of_events import MIN_GAUSSIAN_EVENTS, EventModel, event_likelihood
from sbi_vm.amplitudes.likelihood.samples import Foreign, RunSample
from sbi_vm.errors import TooFewEventsError
from sbi_vm.simulators.vector_meson.intensity import Events, basis, bilinears
from sbi_vm.simulators.vector_meson.observables import isotropic_bilinears
from sbi_vm.simulators.vector_meson.s_wave import s_wave_intensity

__all__ = ["without_s_wave"]

_PRIOR_WIDTH = 0.2  # of each component, relative to the vector meson's amplitudes
_ROUNDS = 4
_MOST_ROWS = 400_000


def without_s_wave(model: EventModel) -> tuple[EventModel, dict[str, float]]:
    """The model with the S wave as foreign events, and the S wave's share of the events.

    The S wave shows in terms that are odd under exchange of the daughters, and the vector meson
    in even ones, so fitting the two in turn converges quickly.
    """
    if model.is_small:
        raise TooFewEventsError(
            f"An S wave needs {MIN_GAUSSIAN_EVENTS} effective events. Widen the bin."
        )
    samples, s_wave = model.samples, torch.zeros(4, dtype=torch.float64)
    responses = [sample.response.thinned(_MOST_ROWS // len(samples)) for sample in samples]
    rows = [response.in_random_states() for response in responses]
    best = model.first_fit
    for _ in range(_ROUNDS):
        _, gaussian = event_likelihood(model)
        best = gaussian.maximize(best)[0]
        theta = gaussian.parameters_of(best)[0]
        amplitudes = model.tier.amplitudes(theta / theta.norm())
        c = bilinears(amplitudes, model.tier)
        weights = [
            response.weight * sample.count / float(response.yields @ c)
            for sample, response in zip(model.samples, responses, strict=True)
        ]
        s_wave, factor = _newton_step(samples, rows, weights, amplitudes, s_wave)
        trials = torch.cat([s_wave[None], s_wave + factor.T, s_wave - factor.T])
        parts = []
        for (reconstructed, true), weight in zip(rows, weights, strict=True):
            added = (weight * s_wave_intensity(amplitudes, trials, true, model.tier)).float()
            central, up, down = added.split([1, 4, 4])
            # The square matters for a component that the interference cannot see.
            shifts = torch.cat([(up - down) / 2, (up + down - 2 * central) / 2**0.5])
            named = {f"S wave {index}": shift for index, shift in enumerate(shifts)}
            parts.append(Foreign(reconstructed, central[0], named))
        subtracted = [
            replace(s, foreign=(*s.foreign, p)) for s, p in zip(samples, parts, strict=True)
        ]
        model = EventModel(subtracted, model.scale is not None)
    total = sum(sample.count for sample in samples)
    shifts = torch.stack([torch.stack(list(part.shifts.values())).sum(1) for part in parts]).sum(0)
    return model, {
        "s_wave_fraction": 1 - model.count / total,
        "s_wave_fraction_sd": float(shifts.norm()) / total,
    }


def _newton_step(
    samples: list[RunSample],
    rows: list[tuple[Events, Events]],
    weights: list[Tensor],
    amplitudes: Tensor,
    s_wave: Tensor,
) -> tuple[Tensor, Tensor]:
    """A better S wave from its four optimal observables, and a root of its covariance."""
    tier, unit = samples[0].response.tier, torch.eye(4, dtype=torch.float64)
    c = bilinears(amplitudes, tier)

    def intensity(c: Tensor, events: Events) -> Tensor:
        return torch.cat([c.float() @ basis(part, tier) for part in events.chunks()]).double()

    def slope(at: Tensor, events: Events) -> Tensor:
        up, down = s_wave_intensity(amplitudes, torch.stack([at + unit, at - unit]), events, tier)
        return (up - down) / 2

    def observables(events: Events) -> Tensor:
        return slope(0 * s_wave, events) / intensity(c.lerp(isotropic_bilinears(tier), 0.1), events)

    residual = torch.zeros(4, dtype=torch.float64)
    jacobian, covariance = torch.zeros(4, 4, dtype=torch.float64), 1e-9 * unit
    for sample, (reconstructed, true), weight in zip(samples, rows, weights, strict=True):
        events, data_weight = sample.subtracted
        in_data, in_mc = observables(events) * data_weight, observables(reconstructed) * weight
        W = intensity(c, true) + s_wave_intensity(amplitudes, s_wave, true, tier)
        residual += in_data.sum(1) - in_mc @ W
        jacobian += in_mc @ slope(s_wave, true).T
        covariance = covariance + in_data @ in_data.T + (in_mc * W) @ (in_mc * W).T
    gain = torch.linalg.solve(covariance, jacobian).T
    posterior = torch.linalg.inv(gain @ jacobian + unit / _PRIOR_WIDTH**2)
    step = posterior @ (gain @ residual - s_wave / _PRIOR_WIDTH**2)
    return s_wave + step, torch.linalg.cholesky((posterior + posterior.T) / 2)
