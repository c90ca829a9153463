"""`robomill tag`."""

from robomill.artifacts.names import find_run
from robomill.artifacts.results import Results
from robomill.artifacts.tags import delete_tag, read_tags, write_tag
from robomill.cli.catalog import open_results, split_results
from robomill.cli.terminal import say, say_json, say_table
from robomill.utils.errors import RobomillError

USAGE = "robomill tag [RUN NAME | --delete NAME] [results=DIR]"


def tag_run(words: list[str], *, force: bool, delete: str | None, as_json: bool) -> None:
    """Gives a training a tag, deletes a tag, or lists all tags."""
    places, given = split_results(words)
    is_complete = len(given) == 2 and delete is None if given else not force
    if len(places) > 1 or not is_complete:
        raise RobomillError(f"Name a run and its tag, or a tag to delete: {USAGE}")
    results, told = open_results("".join(places)), None
    if given:
        name, tag = given
        _require_free(tag)
        target = _target(results, name)
        write_tag(results, tag, target, force=force)
        told = f"{tag} now names {target}, which `robomill gc` keeps whole."
    elif delete is not None:
        told = f"{delete} no longer names {delete_tag(results, delete)}."
    tags = read_tags(results)
    if as_json:
        say_json(tags)
    elif told or not tags:
        say(told or "There are no tags. `robomill tag RUN NAME` gives one.")
    else:
        gone = {a: "" if results.folder(a).exists() else " (gone)" for a in tags.values()}
        say_table([{"tag": tag, "training": a + gone[a]} for tag, a in tags.items()])


def _require_free(tag: str) -> None:
    """Refuses the words to which `init=` gives another meaning."""
    from robomill.config.compose import recipe_names  # Hydra is slow to import
    from robomill.config.finetuning import PUBLISHED, RANDOM

    if tag in (*recipe_names(), PUBLISHED, RANDOM):
        raise RobomillError(f"init={tag} has a meaning already, so choose another tag.")


def _target(results: Results, name: str) -> str:
    found = find_run(results, name)
    if not found or found.results != results:
        raise RobomillError(f"{results.root} has no run {name!r}. `robomill runs` lists them.")
    if found.step is not None:
        raise RobomillError(f"{name} is a checkpoint. Tag its run, {found.id}, to keep them all.")
    if not found.target or not results.folder(found.target).is_dir():
        raise RobomillError(f"{found.target or found.id} has not begun, so it cannot be tagged.")
    return found.target
