import pytest

from robomill.plan.compose import compose_experiment
from robomill.plan.idle_keys import idle_overrides

ANEW = " It is in the run's id all the same, so another value trains anew."


def test_only_typed_keys_that_cannot_act_are_noted():
    words = """
        model.text=false captions.frames=2 text.length=9 canny={low:1,high:2} frames.store=lossless
        frames.jpeg_quality=9 codec.linear.channels=8 codec.wan_vae.source=x
        model.tasks.world_model=0 normalizer.mode=quantile normalizer.tolerance=1 train.lr=1
        train.schedule.kind=constant train.schedule.floor=0.5 wandb.entity=us
        model.surgery.views=zero
    """
    assert list(idle_overrides(compose_experiment(words.split()), "random")) == [
        note.replace(", ", ", setting ", 1)
        + " has no effect."
        + ANEW * note.endswith(("views", "floor"))
        for note in [
            "In a model without text, captions.frames",
            "In a model without text embeddings, text.length",
            "In a model without actions, normalizer.mode",
            "Without model.control=canny, canny.high, canny.low",
            "With frames.store=lossless, frames.jpeg_quality",
            "With codec.kind=linear, codec.wan_vae.source",
            "Without first weights, model.surgery.views",
            "With train.schedule.kind=constant, train.schedule.floor",
            "Without wandb.project, wandb.entity",
        ]
    ]


@pytest.mark.parametrize(("control", "is_noted"), [("null", True), ("canny", False)])
def test_the_plan_has_the_note(project, control, is_noted):
    notes = project.plan("canny.low=50", f"model.control={control}").notes
    assert notes == ["Without model.control=canny, setting canny.low has no effect."] * is_noted
