"""Finds the largest micro-batch that fits on the GPU.

It never tries one that may not: running out of memory inside a collective cannot be undone.
"""

from collections.abc import Callable

import torch

from robomill.loading.order import fixed_draws
from robomill.loading.samples import Samples
from robomill.training.learner import Learner
from robomill.training.shards import local
from robomill.training.world import World

USABLE_SHARE = 0.9  # of the memory; the allocator's blocks never fit together exactly


def largest_fit(share: int, load_of: Callable[[int], float], fixed: float) -> int:
    """The largest divisor of `share` whose load, measured or foreseen, is at most 1.

    `fixed` is the part of the load that is known not to grow.
    Sizes double, so that the line through the last two is never followed far.
    """
    size, load = 1, load_of(1)
    slope = max(load - fixed, 1e-9)
    while size < share:
        larger = min(2 * size, share)
        if load + slope * (larger - size) > 1:
            size += max(int((1 - load) / slope), 0)
            break
        measured = load_of(larger)
        if measured > 1:
            break
        size, load, slope = larger, measured, max((measured - load) / (larger - size), 1e-9)
    return max(divisor for divisor in range(1, size + 1) if share % divisor == 0)


def probe_micro_batch(learner: Learner, samples: Samples, world: World, share: int) -> int:
    if world.device.type != "cuda":
        return share
    weights = [w for w in learner.model.parameters() if w.requires_grad]
    weight_bytes = sum(local(weight).nbytes for weight in weights)
    moments = 0 if learner.optimizer.state else 2 * weight_bytes  # the first step will make them
    resting = torch.cuda.memory_allocated() + weight_bytes
    buffers = [(buffer, buffer.clone()) for buffer in learner.model.buffers()]

    def load(used: float) -> float:
        # Asked each time, since NCCL takes its share only once it is used.
        capacity = USABLE_SHARE * (torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved())
        return float(world.gather([(used + moments) / capacity]).max())

    def load_of(size: int) -> float:
        batch = samples.batch(fixed_draws([0] * size))
        torch.cuda.reset_peak_memory_stats()
        learner.accumulate([batch, batch])  # the second pass has the first one's gradients too
        learner.optimizer.zero_grad()
        torch.cuda.empty_cache()
        return load(torch.cuda.max_memory_allocated())

    size = largest_fit(share, load_of, load(resting))
    for buffer, values in buffers:
        buffer.copy_(values)
    return size
