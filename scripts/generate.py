"""Writes the files that follow from the command line: the reference and the completions.

Run it after changing a command. A test fails while a file is out of date.
"""

from collections.abc import Iterator
from pathlib import Path

import typer
from typer.core import TyperCommand

from jobctl.cli.completion import SCRIPTS
from jobctl.cli.main import CommandGroup

ROOT = Path(__file__).resolve().parents[1]
COMPLETIONS = {"bash": "jobctl.bash", "zsh": "_jobctl", "fish": "jobctl.fish"}


def commands(group: CommandGroup, path: str = "jobctl") -> Iterator[tuple[str, TyperCommand]]:
    for name in group.table:
        command = group.load(name)
        if isinstance(command, CommandGroup):
            yield from commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def reference() -> str:
    pages, shared = [], {}
    for path, command in commands(CommandGroup()):
        text = command.get_help(typer.Context(command, info_name=path, terminal_width=92))
        for title in ("Settings", "Filters"):
            text, found, flags = text.partition(f"\n\n{title}:\n")
            if found:
                shared.setdefault(title, flags)
        takes_filters = "\n\nIt takes the [filters](#filters)." if found else ""
        text = "\n".join(line for line in text.splitlines() if "Show this message" not in line)
        text = text.removesuffix("\nOptions:").strip()
        pages.append(f"## {path}\n\n```text\n{text}\n```{takes_filters}")
    return "\n\n".join(
        [
            "# Command reference",
            "<!-- Written by scripts/generate.py. -->",
            "## Settings\n\nEvery command takes these, before or after its name. "
            "See [Settings](settings.md).",
            f"```text\n{shared['Settings']}\n```",
            "## Filters\n\nAll but `--since` and `--until` can be repeated.",
            f"```text\n{shared['Filters']}\n```",
            *pages,
        ]
    )


def generated() -> dict[Path, str]:
    files = {ROOT / "docs/commands.md": reference()}
    for shell, name in COMPLETIONS.items():
        files[ROOT / "completions" / name] = SCRIPTS[shell]
    return {path: f"{text.strip()}\n" for path, text in files.items()}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
