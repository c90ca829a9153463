"""A source's staged actions, in the form that is normalised."""

from collections.abc import Iterable

from robomill.config.layout import ActionLayout
from robomill.errors import ConfigError
from robomill.store.staged import Staged
from robomill.transforms.actions import Values
from robomill.transforms.layout import lay_out


def read_actions(
    staged: Staged, column: str, episodes: Iterable[int], layout: ActionLayout | None
) -> dict[int, Values]:
    """Each episode's rows x channels."""
    actions = staged.column(column, episodes)
    for episode, rows in actions.items():
        try:
            actions[episode] = lay_out(rows, layout)
        except ConfigError as error:
            source = staged.datasets[episode]
            raise ConfigError(f"Episode {episode} of the source {source}: {error}") from None
    return actions
