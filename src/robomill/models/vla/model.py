"""pi0.5: a vision-language model, and an expert that attends to it to predict actions.

Shapes: B samples, L tokens, and N noisy chunks of S steps and C channels.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from robomill.config.diffusion import FlowConfig, SamplingConfig
from robomill.config.language import Kind
from robomill.config.model import Blueprint
from robomill.models.base import Batch, Compiler, Policy, Published
from robomill.models.diffusion import draws
from robomill.models.diffusion.flow import Streams, mean_within, sampling_levels, solve
from robomill.models.diffusion.prefix import Prefix, continued
from robomill.models.vla.config import LOGITS_AT_ONCE, VlaConfig
from robomill.models.vla.fused import FusedPi05
from robomill.models.vla.network import (
    GemmaActionExpert,
    KVCache,
    VisionLanguageModel,
    until_end,
    with_pictures,
)
from robomill.models.vla.state_dict_adapter import starting_weights
from robomill.utils.errors import ConfigError

LOWEST_LEVEL, LEVEL_POWER = 0.001, 1.5  # above the lowest, noise levels follow Beta(1.5, 1)
LOG_SUM_WEIGHT = 1e-4  # the z-loss, which keeps the text logits from drifting
EVEN_STEPS = FlowConfig(shift=1)


class VisionLanguageActionModel(Policy):
    """pi0.5, trained by flow matching on actions and, optionally, on text and FAST tokens."""

    can_replay = True
    continues_prefix = True

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        config, language = blueprint.model, blueprint.samples.language
        assert isinstance(config, VlaConfig) and language and blueprint.action_channels
        self.config, self.channels = config, blueprint.action_channels
        self.padded_channels = config.expert.channels or self.channels
        if self.channels > self.padded_channels:
            raise ConfigError(
                f"model.expert.channels={self.padded_channels}, and the actions have "
                f"{self.channels}. Set it to null, which published weights do not fit."
            )
        clip = blueprint.samples.clip
        self.vlm = VisionLanguageModel(config, clip.latent_views, clip.frames.width)
        self.expert = GemmaActionExpert(config, self.padded_channels)
        self._fused: FusedPi05 | None = None
        self.learned = [Kind.TARGET] * bool(language.recipe) + [Kind.CODE] * bool(language.codes)
        if not self.learned:
            self.vlm.keep_to_memories()
            if config.insulate:
                self.vlm.requires_grad_(False)

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return [*self.vlm.vision.encoder.layers, *self.vlm.blocks, *self.expert.blocks]

    @property
    def rate_scales(self) -> dict[str, float]:
        return {"vlm.embedding.weight": self.config.head_lr_scale}

    def published_weights(self, folder: Path) -> Published:
        return starting_weights(folder, self.blueprint, self.state_dict(), bool(self.learned))

    def with_less_padding(self, batch: Batch, multiple: int) -> Batch:
        longest = int((batch["kinds"] != Kind.PADDING).sum(1).max())
        length = -(-longest // multiple) * multiple
        return batch | {key: batch[key][:, :length] for key in ("tokens", "kinds")}

    def finalize(self) -> None:
        self._fused = FusedPi05(self.vlm, self.expert)

    def speed_up(self, compiler: Compiler) -> None:
        if self._fused:
            self._fused.compile(compiler)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        # Finding these syncs with the GPU, so it is done before any work is queued.
        places = _learned_places(batch["kinds"]) if self.learned else None
        hidden, memories = self.vlm(*_inputs(batch))
        if self.config.insulate:
            memories = [KVCache(keys.detach(), values.detach()) for keys, values in memories]
        parts = {"flow": self._flow_loss(batch, memories)}
        if places:
            parts |= self._token_losses(batch, hidden, places)
        weighted = [getattr(self.config.losses, name) * part for name, part in parts.items()]
        figures = {"loss": torch.stack(weighted).sum()}
        figures |= {f"{name}_loss": part for name, part in parts.items()}
        return figures

    def predict(self, batch: Batch, sampling: SamplingConfig) -> Batch:
        shape = (1, batch["actions"].shape[1], self.padded_channels)
        noise = draws.normal(batch["seed"], "actions noise", shape)
        with self._blocks_uncompiled():
            return {"actions": self.sample(batch, noise, sampling)[:, 0, :, : self.channels]}

    def sample(self, batch: Batch, noise: Tensor, sampling: SamplingConfig) -> Tensor:
        """Denoises `noise` (B, N, S, padded channels) into action chunks.

        The images and the prompt are encoded once, and each step then runs only the expert.
        """
        prefix, guidance = Prefix.given(batch), sampling.prefix_guidance
        velocity = self._velocity_given(
            batch, *noise.shape[1:3], needs_grad=bool(prefix and guidance)
        )

        def guess(noisy: Streams, level: float) -> Streams:
            def denoise(x: Tensor) -> Tensor:
                return (x - level * velocity(x, level))[..., : self.channels]

            # No loss constrains the padding channels, whose clean value is known to be zero.
            return {"x": self._padded(continued(denoise, noisy["x"], level, prefix, guidance))}

        levels = sampling_levels(EVEN_STEPS, sampling)
        return solve(guess, {"x": noise}, levels, two_step=sampling.solver == "two_step")["x"]

    def write(self, batch: Batch, end: int, most: int) -> Tensor:
        if self._fused:
            tokens = self._fused.likeliest_tokens(*_inputs(batch), most, self.replay)
        else:
            tokens = self.vlm.likeliest_tokens(*_inputs(batch))
        with self._blocks_uncompiled():
            return until_end(tokens, end, most, self.shard_group)

    def _velocity_given(
        self, batch: Batch, chunks: int, steps: int, *, needs_grad: bool
    ) -> Callable[[Tensor, float], Tensor]:
        """Returns the expert as a function of the noisy chunks and their noise level."""
        if self._fused and not needs_grad:  # it overwrites what a backward pass would read
            return self._fused.velocity_given(*_inputs(batch), chunks, steps)
        memories, kinds = self.vlm(*_inputs(batch))[1], self._all_kinds(batch)
        return lambda x, level: self.expert(x, x.new_full(x.shape[:2], level), memories, kinds)

    def _blocks_uncompiled(self) -> AbstractContextManager[None]:
        """Runs training's blocks eagerly, since they would be recompiled for each prompt length."""
        return nullcontext() if self._fused else torch.compiler.set_stance("force_eager")

    def _all_kinds(self, batch: Batch) -> Tensor:
        return with_pictures(batch["kinds"], self.vlm.picture_tokens)

    def _padded(self, actions: Tensor) -> Tensor:
        return F.pad(actions, (0, self.padded_channels - self.channels))

    def _flow_loss(self, batch: Batch, memories: list[KVCache]) -> Tensor:
        seeds, count = batch["seed"], self.config.expert.draws
        clean = self._padded(batch["actions"])[:, None]
        noise = draws.normal(seeds, "actions noise", (count, *clean.shape[2:]))
        shares = draws.power_law(seeds, "actions level", [count], LEVEL_POWER)
        levels = LOWEST_LEVEL + (1 - LOWEST_LEVEL) * shares
        noisy = clean.lerp(noise, levels[..., None, None])
        velocity = self.expert(noisy, levels, memories, self._all_kinds(batch))
        errors = (velocity - (noise - clean))[..., : self.channels].square().mean((1, 3))
        return mean_within(errors * batch["acts"][:, None], batch.get("length"))

    def _token_losses(
        self, batch: Batch, hidden: Tensor, places: tuple[Tensor, ...]
    ) -> dict[str, Tensor]:
        """Averages each loss within a sample, then over samples. One without such tokens adds 0."""
        (rows, columns), kinds = places, batch["kinds"]
        labels, head = batch["tokens"][rows, columns], self.vlm.embedding.weight
        entropies, log_sums = token_losses(hidden[rows, columns - 1], head, labels)
        terms = {
            Kind.TARGET: ("text", entropies + LOG_SUM_WEIGHT * log_sums.square()),
            Kind.CODE: ("fast", entropies),
        }
        losses = {}
        for kind in self.learned:
            (name, values), is_own = terms[kind], kinds == kind
            shares = is_own / is_own.sum(1, keepdim=True).clamp(min=1)
            losses[name] = (values * shares[rows, columns]).sum() / len(kinds)
        return losses


def _learned_places(kinds: Tensor) -> tuple[Tensor, ...]:
    return ((kinds == Kind.TARGET) | (kinds == Kind.CODE)).nonzero(as_tuple=True)


def _inputs(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    return batch["latents"][:, :, :, 0], batch["tokens"], batch["kinds"]


def token_losses(hidden: Tensor, head: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's cross-entropy, and the logsumexp of its logits.

    `hidden` is (tokens, width) and `head` (vocabulary, width). Many tokens are processed in chunks,
    whose logits are dropped and recomputed in the backward pass.
    """
    size = max(LOGITS_AT_ONCE // len(head), 1)
    if len(labels) <= size:
        return _of_lot(hidden, head, labels)
    lots = [
        checkpoint(_of_lot, rows, head, own, use_reentrant=False, preserve_rng_state=False)
        for rows, own in zip(hidden.split(size), labels.split(size), strict=True)
    ]
    entropies, log_sums = map(torch.cat, zip(*lots, strict=True))
    return entropies, log_sums


def _of_lot(hidden: Tensor, head: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits = F.linear(hidden, head).float()
    log_sums = logits.logsumexp(1)
    return log_sums - logits.gather(1, labels[:, None])[:, 0], log_sums
