"""The whole configuration of one experiment."""

from dataclasses import field
from typing import Literal

from pydantic import NonNegativeInt

from robomill.config.base import Name, section
from robomill.config.captions import CaptionsConfig
from robomill.config.cluster import ResourcesConfig, SiteConfig
from robomill.config.data import (
    ActionsConfig,
    CannyConfig,
    DatasetConfig,
    ExpectConfig,
    FramesConfig,
    NormalizerConfig,
    StateConfig,
    WindowConfig,
)
from robomill.config.dreams import DreamConfig, HorizonConfig
from robomill.config.export import ExportConfig
from robomill.config.features import CodecConfig, TextConfig
from robomill.config.filter import FilterConfig, SplitConfig
from robomill.config.init import InitConfig
from robomill.config.language import LanguageConfig
from robomill.config.model import AnyModelConfig
from robomill.config.parallel import Layout, ParallelConfig, lay_out
from robomill.config.rollouts import RolloutsConfig
from robomill.config.sampling import SamplingConfig
from robomill.config.training import EvaluateConfig, TrainConfig
from robomill.config.validation import ValidationConfig
from robomill.config.watching import CheckpointsConfig, MonitorConfig, WandbConfig

DEFAULT_RESULTS = "results"


@section
class Experiment:
    size: Literal["tiny", "small", "full"]
    results: Name = DEFAULT_RESULTS
    seed: NonNegativeInt = 0
    """Decides the first weights, the order of samples and their noise."""

    dataset: DatasetConfig
    expect: ExpectConfig = field(default_factory=ExpectConfig)
    frames: FramesConfig
    captions: CaptionsConfig
    canny: CannyConfig = field(default_factory=CannyConfig)
    filter: FilterConfig = field(default_factory=FilterConfig)
    split: SplitConfig = field(default_factory=SplitConfig)
    window: WindowConfig
    actions: ActionsConfig = field(default_factory=ActionsConfig)
    state: StateConfig = field(default_factory=StateConfig)
    normalizer: NormalizerConfig = field(default_factory=NormalizerConfig)
    text: TextConfig
    language: LanguageConfig | None = None
    codec: CodecConfig
    model: AnyModelConfig
    init: InitConfig = field(default_factory=InitConfig)
    train: TrainConfig
    validation: ValidationConfig
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    evaluate: EvaluateConfig = field(default_factory=EvaluateConfig)
    rollouts: RolloutsConfig = field(default_factory=RolloutsConfig)
    horizon: HorizonConfig = field(default_factory=HorizonConfig)
    dream: DreamConfig = field(default_factory=DreamConfig)
    export: ExportConfig = field(default_factory=ExportConfig)

    # No id depends on these.
    site: SiteConfig = field(default_factory=SiteConfig)
    resources: ResourcesConfig = field(default_factory=ResourcesConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    checkpoints: CheckpointsConfig = field(default_factory=CheckpointsConfig)
    monitor: MonitorConfig = field(default_factory=MonitorConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)

    def __post_init__(self) -> None:
        needs = self.model.needs
        if not needs.embeddings and (self.train.text_dropout or self.sampling.guidance != 1):
            raise ValueError(
                "train.text_dropout and sampling.guidance need a model with text embeddings."
            )
        if bool(self.language) != bool(needs.vocabulary):
            raise ValueError(
                "The `language` keys are for a model that reads tokens, such as model=pi05, "
                "and such a model needs them."
            )
        ranks = self.layout.ranks
        if min(self.monitor.ranks) >= ranks:
            raise ValueError(f"monitor.ranks={self.monitor.ranks} has none of the {ranks} ranks.")

    @property
    def layout(self) -> Layout:
        return lay_out(self.resources, self.parallel, self.train)
