"""Noise with a picture's structure: its phase at low frequencies, and nothing else of it."""

import torch
import torch.nn.functional as F
from torch import Tensor

FALL_OFF = 2.0  # bins over which the picture's phase fades beyond the cutoff
CAPPED_SHARE = 0.05
LARGEST = 5.0


def structured_noise(clean: Tensor, noise: Tensor, cutoffs: Tensor) -> Tensor:
    """Both are (B, ..., H, W). `cutoffs` (B,) count bins of the padded grid's spectrum."""
    height, width = clean.shape[-2:]
    top, left = height // 4, width // 4
    padded_clean, padded_noise = (
        F.pad(values.float().flatten(1, -3), (left, left, top, top), mode="reflect")
        for values in (clean, noise)
    )
    sides = padded_clean.shape[-2:]
    rows, columns = (torch.fft.fftfreq(n, 1 / n, device=clean.device) for n in sides)
    beyond = rows[:, None].hypot(columns) - cutoffs.clamp(max=min(sides) / 2).view(-1, 1, 1, 1)
    kept = torch.exp(-(beyond.clamp(min=0) ** 2) / (2 * FALL_OFF**2))
    spectrum = torch.fft.fft2(padded_noise)
    phase = _phase(spectrum).lerp(_capped(_phase(torch.fft.fft2(padded_clean))), kept)
    mixed = torch.fft.ifft2(torch.polar(_capped(spectrum.abs()), phase)).real
    mixed = mixed[..., top : top + height, left : left + width].reshape(noise.shape)
    return torch.where(mixed.abs() > LARGEST, noise, mixed)


def _phase(spectrum: Tensor) -> Tensor:
    """Real bins have a phase of 0 or pi, and rounding must not turn the latter into -pi."""
    is_real = spectrum.imag.abs() <= 1e-5 * spectrum.real.abs()
    return torch.atan2(spectrum.imag.masked_fill(is_real, 0), spectrum.real)


def _capped(values: Tensor) -> Tensor:
    """At each sample's own percentile, so that it does not depend on its batch."""
    flat = values.flatten(1)
    above = flat.shape[1] - max(round((1 - CAPPED_SHARE) * flat.shape[1]), 1)
    cap = flat.topk(above + 1, sorted=False).values.amin(1)  # kthvalue keeps one GPU core busy
    return values.minimum(cap.view(-1, 1, 1, 1))
