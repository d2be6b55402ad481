"""The flags that commands share. Each function's signature is the definition of its flags."""

from typing import Annotated, Any

from typer import Argument, Option

HELP = ("-h", "--help")
SETTINGS_WITH_A_VALUE = (
    *("--url", "--system", "--namespace", "--registry", "--journal"),
    *("--config", "--profile", "--timeout", "--password-file"),
)


def flag(name: str, metavar: str | None, meaning: str, **more: Any) -> Any:
    """Return an option called `name`, or by several names with spaces between them."""
    return Option(*name.split(), metavar=metavar, help=meaning, show_default=False, **more)


def argument(metavar: str, meaning: str) -> Any:
    return Argument(metavar=metavar, help=meaning, show_default=False)


Text = str | None
Texts = list[str] | None
Versions = Annotated[list[int] | None, flag("--version", "N", "Only this payload version.", min=1)]
Limit = Annotated[int | None, flag("--limit", "N", "Take at most this many jobs.", min=1)]
DryRun = Annotated[bool, flag("--dry-run", None, "Show the plan and change nothing.")]
Archive = Annotated[Text, flag("--archive", "FILE", "Save the jobs here, not beside the journal.")]
Note = Annotated[Text, flag("--note", "TEXT", "Why you make this change. history shows it.")]
Yes = Annotated[bool, flag("--yes -y", None, "Do not ask. Needed where there is no terminal.")]


def filters(
    names: Annotated[
        Texts, argument("[NAME]...", "Only these wire names, or patterns: billing.*")
    ] = None,
    versions: Versions = None,
    queues: Annotated[Texts, flag("--queue", "NAME", "Only this queue.")] = None,
    states: Annotated[Texts, flag("--state", "STATE", "Only this state.")] = None,
    ids: Annotated[Texts, flag("--id", "ID", "Only this job; - reads ids from stdin.")] = None,
    causes: Annotated[Texts, flag("--cause", "CAUSE", "Only jobs parked for this cause.")] = None,
    error: Annotated[
        Text, flag("--error", "TEXT", "Only jobs whose error contains this text.")
    ] = None,
    since: Annotated[
        Text, flag("--since", "WHEN", "Parked, or else enqueued, since: 2h, 3d or a date.")
    ] = None,
    until: Annotated[
        Text, flag("--until", "WHEN", "The same, up to then. A date means 00:00.")
    ] = None,
    where: Annotated[
        Texts, flag("--where", "PATH=VALUE", "Only jobs with this payload value: customer.id=42.")
    ] = None,
    stalled: Annotated[bool, flag("--stalled", None, "Only jobs of a silent worker.")] = False,
) -> None:
    """Filters"""


def settings(
    url: Annotated[Text, flag("--url", "URL", "The store: postgresql://, redis://, ...")] = None,
    system: Annotated[Text, flag("--system", "NAME", "The queue system. Detected.")] = None,
    namespace: Annotated[
        Text, flag("--namespace", "NAME", "Schema, table prefix or key prefix. Detected.")
    ] = None,
    registry: Annotated[
        Texts,
        flag(
            "--registry",
            "SOURCE",
            "module[:object], schema folder, manifest, exec:COMMAND or @workers.",
        ),
    ] = None,
    journal: Annotated[Text, flag("--journal", "FILE", "Where changes are recorded.")] = None,
    config: Annotated[Text, flag("--config", "FILE", "The settings file.")] = None,
    profile: Annotated[Text, flag("--profile", "NAME", "A profile of the settings file.")] = None,
    timeout: Annotated[Text, flag("--timeout", "SPAN", "Wait this long for a reply (30s).")] = None,
    password_file: Annotated[
        Text, flag("--password-file", "FILE", "Read the store's password from a file.")
    ] = None,
    ask_workers: Annotated[
        bool, flag("--ask-workers", None, "Ask workers for what the store hides.")
    ] = False,
    json: Annotated[bool, flag("--json", None, "Print JSON.")] = False,
) -> None:
    """Settings"""


def all_profiles(
    all_profiles: Annotated[
        bool, flag("--all-profiles", None, "Run on each profile, and exit with the worst code.")
    ] = False,
) -> None:
    """The flag of the commands that can read several stores at once."""
