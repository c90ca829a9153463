"""PaliGemma: SigLIP's tokens of each picture, and then the text, through Gemma."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import SiglipVisionConfig, SiglipVisionModel

from robomill.config.language import Kind
from robomill.config.vla_model import VlaConfig
from robomill.models.layers.positions import rotation_1d
from robomill.models.vla.gemma import Block, Memory, Norm
from robomill.models.vla.sequence import Attending, prefix_attention, with_pictures


class VisionLanguageModel(nn.Module):
    def __init__(self, config: VlaConfig, pictures: int, picture_side: int) -> None:
        super().__init__()
        self.head_size, vision = config.head_size, config.vision
        self.picture_tokens = pictures * (picture_side // vision.patch) ** 2
        sizes = {
            "hidden_size": vision.width,
            "intermediate_size": vision.ffn_width,
            "num_hidden_layers": vision.layers,
            "num_attention_heads": vision.heads,
            "image_size": picture_side,
            "patch_size": vision.patch,
            "vision_use_head": False,
        }
        self.vision = SiglipVisionModel(SiglipVisionConfig.from_dict(sizes))
        self.projector = nn.Linear(vision.width, config.width)
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        """It is the head too."""
        nn.init.normal_(self.embedding.weight, std=config.width**-0.5)
        self.blocks = nn.ModuleList(
            Block(config, config.width, config.ffn_width, Norm) for _ in range(config.layers)
        )
        self.norm = Norm(config.width)

    def keep_to_memories(self) -> None:
        """Where it writes nothing, and only the actions read it."""
        last = self.blocks[-1]
        assert isinstance(last, Block)
        last.keep_to_memory()
        self.norm.requires_grad_(False)

    def forward(
        self, pictures: Tensor, tokens: Tensor, kinds: Tensor
    ) -> tuple[Tensor | None, list[Memory]]:
        """`pictures` are (B, V, 3, H, W) in [-1, 1]. Gives what the head reads at each of the
        `tokens` (B, L), and each layer's memory of the pictures and the tokens."""
        seen = self.projector(self.vision(pictures.flatten(0, 1)).last_hidden_state)
        seen = seen.reshape(len(tokens), self.picture_tokens, -1).float()
        attending = prefix_attention(with_pictures(kinds, self.picture_tokens))
        hidden, memories = self._run(torch.cat([seen, self._embed(tokens)], dim=1), attending)
        return None if hidden is None else self.norm(hidden[:, self.picture_tokens :])[0], memories

    def write(
        self,
        pictures: Tensor,
        tokens: Tensor,
        kinds: Tensor,
        end: int,
        most: int,
        ranks: dist.ProcessGroup | None,
    ) -> Tensor:
        """The likeliest tokens after each prompt: (B, up to `most`), filled with `end`.

        The `ranks` go on until all of them have ended.
        """
        hidden, memories = self(pictures, tokens, kinds)
        lengths = (kinds != Kind.PADDING).sum(1)
        hidden = hidden[torch.arange(len(tokens)), lengths - 1]
        sees = with_pictures(kinds, self.picture_tokens) != Kind.PADDING
        written: list[Tensor] = []
        has_ended = torch.zeros_like(lengths, dtype=torch.bool)
        while True:
            token = F.linear(hidden, self.embedding.weight).argmax(-1).masked_fill(has_ended, end)
            written.append(token)
            has_ended = token == end
            if len(written) == most or _on_all(ranks, has_ended.all()):
                return torch.stack(written, dim=1)
            sees = F.pad(sees, (0, 1), value=True)
            attending = Attending(sees.sum(1, keepdim=True) - 1, sees[:, None, None])
            hidden, own = self._run(self._embed(token[:, None]), attending, memories)
            hidden = self.norm(hidden)[0][:, 0]
            memories = [memory.then(new) for memory, new in zip(memories, own, strict=True)]

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens) * math.sqrt(self.embedding.embedding_dim)

    def _run(
        self, hidden: Tensor, attending: Attending, earlier: Sequence[Memory] = ()
    ) -> tuple[Tensor | None, list[Memory]]:
        rotation = rotation_1d(attending.positions, self.head_size, pairs_neighbours=False)
        memories = []
        for depth, block in enumerate(self.blocks):
            hidden, own = block(
                hidden, rotation, attending.sees, earlier[depth] if earlier else None
            )
            memories.append(own)
        return hidden, memories


def _on_all(ranks: dist.ProcessGroup | None, holds: Tensor) -> bool:
    holds = holds.int()
    if ranks:
        dist.all_reduce(holds, dist.ReduceOp.MIN, ranks)
    return bool(holds)
