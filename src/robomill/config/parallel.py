"""Keys for distributed training, and the process layout that follows from them."""

from dataclasses import field

from pydantic import PositiveInt

from robomill.config.base import Name, section
from robomill.config.cluster import ResourcesConfig
from robomill.config.training import TrainConfig

FEWEST_CPUS = 8


@section
class ParallelConfig:
    """Configures data, sharded and context parallelism."""

    ranks: PositiveInt | None = None
    """The world size. By default one rank per GPU, or else per node. Set it only for several ranks
    on CPUs, with `resources.gpus=0`."""
    shard_size: PositiveInt = 1
    """The number of ranks over which weights, gradients, optimizer state and EMA are sharded,
    capped at the world size. 1 is DDP, all ranks FSDP2, and a divisor HSDP."""
    unsharded: list[Name] = field(default_factory=list)
    """Patterns for modules or weights that every rank holds whole, such as `"*.times"`."""
    context: PositiveInt = 1
    """The context-parallel degree: how many ranks split each sample's tokens. Only for video
    models. It must divide `model.heads`."""
    timeout_seconds: PositiveInt = 1800
    """How long the ranks may make no progress. It must cover loading and compiling."""
    connect_seconds: PositiveInt = 120
    """The timeout of the all-reduce with which the ranks test their network at startup."""


@section
class Layout:
    """Describes a training job's processes, with every default filled in."""

    nodes: int
    ranks: int
    shard_size: int
    context: int
    cpus: int
    memory_gb: int

    @property
    def node_ranks(self) -> int:
        """The number of ranks on each node."""
        return self.ranks // self.nodes

    @property
    def readers(self) -> int:
        """The data-parallel degree: the number of rank groups that see different samples."""
        return self.ranks // self.context


def lay_out(resources: ResourcesConfig, parallel: ParallelConfig, train: TrainConfig) -> Layout:
    """Computes the process layout, and checks it against the batch size."""
    nodes, gpus = resources.nodes, resources.gpus
    ranks = parallel.ranks or nodes * max(gpus, 1)
    if gpus and ranks != nodes * gpus:
        raise ValueError(
            f"parallel.ranks={ranks} is not resources.nodes={nodes} x resources.gpus={gpus}. "
            "Set only those two, or resources.gpus=0 for ranks on CPUs."
        )
    layout = Layout(
        nodes=nodes,
        ranks=ranks,
        shard_size=min(parallel.shard_size, ranks),
        context=parallel.context,
        cpus=resources.cpus or max(FEWEST_CPUS, ranks // nodes * (train.workers + 2)),
        memory_gb=resources.memory_gb or ranks // nodes * resources.model_memory_gb,
    )
    divisors = {
        "resources.nodes": nodes,
        "parallel.shard_size": layout.shard_size,
        "parallel.context": layout.context,
    }
    for key, divisor in divisors.items():
        if ranks % divisor:
            raise ValueError(f"{key}={divisor} must divide the number of ranks, {ranks}.")
    if train.cuda_graph and ranks > 1:
        raise ValueError(f"train.cuda_graph=true needs one rank, not {ranks}. Set it to false.")
    if train.cuda_graph and train.micro_batch == "auto":
        raise ValueError(
            "train.cuda_graph=true keeps a step's memory for good, so train.micro_batch=auto "
            "would leave none for validation. Give a number."
        )
    if train.offload_ema and (train.cuda_graph or layout.shard_size > 1):
        other = "train.cuda_graph=true" if train.cuda_graph else "parallel.shard_size above 1"
        raise ValueError(f"train.offload_ema=true does not work with {other}. Set it to false.")
    if train.precision == "fp8" and gpus and not train.compile:
        raise ValueError(
            "train.precision=fp8 is slower than bf16 unless its casts are compiled. Set "
            "train.compile=true."
        )
    micro_batch = train.micro_batch if isinstance(train.micro_batch, int) else None
    if train.batch_size % (layout.readers * (micro_batch or 1)):
        raise ValueError(
            f"train.batch_size={train.batch_size} must be a multiple of {ranks} ranks"
            + (f" / parallel.context={layout.context}" if layout.context > 1 else "")
            + (f" x train.micro_batch={micro_batch}." if micro_batch else ".")
        )
    return layout
