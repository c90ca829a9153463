"""robocasa_pi05 on the errands, with a tokenizer that needs no download.

The errands have one camera and the recipe asks for three, which a trial goes without.
"""

from support.errands import write_errands
from support.project import Project
from support.words import write_tokenizer

LOOP = ["rollouts.environment=support.errands.Errand", "rollouts.execute=4"]
BRIEF = ["train.steps=4", "train.schedule.warmup=1", "train.schedule.length=4"]
BRIEF += ["validation.every=2", "validation.clips=3", "validation.first_samples=8"]
BRIEF += ["evaluate.clips=6", "evaluate.videos=1", "sampling.steps=2"]


class Speaking(Project):
    @classmethod
    def start(cls, folder, episodes, **options):
        project = cls(folder, "robocasa_pi05")
        write_errands(project.data, episodes, **options)
        project.words = write_tokenizer(folder / "tokenizer")
        return project

    def overrides(self, *changes):
        return [
            *["experiment=robocasa_pi05", "size=tiny", f"dataset.source={self.data}"],
            *[f"results={self.results}", *self.words, "actions.mode=relative"],
            *["window.chunk=8", "language.length=64", "language.fast.length=16"],
            *["language.fast.skip=0", "language.fast.vocabulary=300", *changes],
        ]
