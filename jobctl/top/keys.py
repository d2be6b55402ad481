"""The keys: what each one does, and the page that lists them."""

from typing import NamedTuple

from jobctl.top.pages import Cell, Page


class Key(NamedTuple):
    """One line of the list of keys."""

    shown: str
    meaning: str
    actions: dict[str, str]  # for each key as Textual names it, an action of the app


_TO_LOOK = (
    Key("↓ ↑  j k", "Move", {"down": "move(1)", "j": "move(1)", "up": "move(-1)", "k": "move(-1)"}),
    Key(
        "PgDn PgUp",
        "Move by a screen",
        {"pagedown": "move_screens(1)", "pageup": "move_screens(-1)"},
    ),
    Key("Home End", "Go to the first or last row", {"home": "jump(-1)", "end": "jump(1)"}),
    Key("n b", "Next or previous page of jobs or history", {"n": "page(1)", "b": "page(-1)"}),
    Key(
        "→ ←  Tab  1-6",
        "Change tabs",
        {
            "right": "next_tab(1)",
            "tab": "next_tab(1)",
            "left": "next_tab(-1)",
            "shift+tab": "next_tab(-1)",
        }
        | {str(number + 1): f"tab({number})" for number in range(6)},
    ),
    Key("Enter", "Open a row's jobs, or a job", {"enter": "open"}),
    Key("Esc", "Clear the filter, or go back", {"escape": "go_back", "backspace": "go_back"}),
    Key("/", "Filter by text. Enter keeps the filter", {"slash": "filter"}),
    Key("v", "Show or hide the payload's values, on an open job", {"v": "payload"}),
    Key("s", "Switch to the next profile", {"s": "next_profile"}),
    Key("Ctrl-R", "Load the code and the settings again", {"ctrl+r": "reload"}),
    Key("?", "List the keys", {"question_mark": "keys"}),
    Key("q", "Quit", {"q": "quit"}),
)
_TO_CHANGE = (
    Key("r", "Requeue a job, or a row's parked jobs", {"r": "change('r')"}),
    Key("d", "Discard a job, or a row's parked jobs", {"d": "change('d')"}),
    Key("p", "Pause or resume a queue, in Queues", {"p": "change('p')"}),
    Key("u", "Undo a discard or an edit, in History", {"u": "change('u')"}),
)
# The key of each of a row's commands.
CHANGE_KEYS = {"requeue": "r", "discard": "d", "pause": "p", "resume": "p", "undo": "u"}


def _keys(is_read_only: bool) -> tuple[Key, ...]:
    return _TO_LOOK if is_read_only else _TO_LOOK + _TO_CHANGE


def actions(is_read_only: bool) -> dict[str, str]:
    return {name: action for key in _keys(is_read_only) for name, action in key.actions.items()}


def page(is_read_only: bool) -> Page:
    lines = [f"{key.shown:15}{key.meaning}" for key in _keys(is_read_only)]
    if not is_read_only:
        lines.append(f"{'':15}These four run a command, which shows its plan and asks.")
    lines += [
        "",
        "A wire name is the name that a job is stored under, and v1 its payload's version.",
        "Parked jobs wait for a person. Jobs in flight are all the other unfinished ones.",
        "? is a value that jobctl cannot see, and 12+ means at least 12.",
    ]
    return Page(lines=list(map(Cell, lines)))
