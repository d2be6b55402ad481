"""Shell completion. Each script hands jobctl the line so far, and gets a candidate per line."""

import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from jobctl.cli.options import SETTINGS_WITH_A_VALUE

LINE_VARIABLE = "_JOBCTL_COMPLETE"

SCRIPTS = {
    "bash": f"""\
_jobctl() {{
  local line=${{COMP_LINE:0:COMP_POINT}}
  # Bash starts a new word at a colon, and wire names hold colons.
  local word=${{line##* }} IFS=$'\\n'
  local typed=${{word%"$2"}}
  COMPREPLY=($({LINE_VARIABLE}=$line "$1" 2>/dev/null))
  COMPREPLY=("${{COMPREPLY[@]#"$typed"}}")
}}
complete -o default -F _jobctl jobctl
""",
    "zsh": f"""\
#compdef jobctl
_jobctl() {{
  local -a found
  found=(${{(f)"$({LINE_VARIABLE}="${{words[1,CURRENT]}}" $words[1] 2>/dev/null)"}})
  compadd -a found || _files
}}
if [[ $funcstack[1] == _jobctl ]]; then _jobctl; else compdef _jobctl jobctl; fi
""",
    "fish": f"""\
function __jobctl_complete
    set -l found (env {LINE_VARIABLE}=(commandline -cp | string collect) jobctl 2>/dev/null)
    string join \\n -- $found
    set -q found[1]; or __fish_complete_path (commandline -ct)
end
complete -c jobctl -f -a '(__jobctl_complete)'
""",
}


def candidates(root: Any, line: str) -> list[str]:
    """Return the completions of the last word on `line`, given the root group of commands."""
    try:
        _, *words, start = shlex.split(line + "\0")
    except ValueError:
        return []
    start = start.removesuffix("\0")
    command = root
    rest: list[str] = []
    for word in words:
        is_value = bool(rest) and rest[-1] in SETTINGS_WITH_A_VALUE
        if word in getattr(command, "table", ()) and not is_value:
            command = command.load(word)
        else:
            rest.append(word)
    return sorted(each for each in _offers(command, rest, start) if each.startswith(start))


def _offers(command: Any, words: list[str], start: str) -> Iterable[str]:
    """Return all that may follow `words`: commands, flags, a flag's values or wire names."""
    last = words[-1] if words else ""
    if hasattr(command, "table"):
        if last in SETTINGS_WITH_A_VALUE:
            return _values(last)
        return (*SETTINGS_WITH_A_VALUE, "--json", "--help") if start[:1] == "-" else command.table
    options = [each for each in command.params if each.param_type_name == "option"]
    if any(last in each.opts and not each.is_flag for each in options):
        return _values(last)
    if start.startswith("-"):
        return ["--help", *(name for each in options for name in each.opts if name[1] == "-")]
    arguments = (each.metavar for each in command.params if each not in options)
    if any(each in ("NAME", "[NAME]", "[NAME]...") for each in arguments):
        return _wire_names(command.make_context("", words, resilient_parsing=True).params)
    return ()


def _values(option: str) -> Iterable[str]:
    """Return the values that an option takes, where they are a fixed set."""
    from jobctl.model import UNFINISHED, State, Verdict
    from jobctl.systems import SYSTEMS

    known: dict[str, Iterable[str]] = {
        "--system": SYSTEMS,
        "--state": State,
        "--ignore": [*UNFINISHED, "schedules", "unreadable", "unseen", "recent"],
        "--allow": Verdict,
    }
    return known.get(option, ())


def _wire_names(flags: Mapping[str, Any]) -> Iterable[str]:
    """Return the store's wire names that are safe to put on a command line."""
    from jobctl.config.session import Session
    from jobctl.errors import JobctlError
    from jobctl.model import Selection

    # Pressing Tab must neither hang nor import the application.
    with (
        suppress(JobctlError),
        Session({**flags, "timeout": "2s", "registry": [""], "ask_workers": "no"}) as session,
    ):
        names = {each.wire_name or "" for each in session.store.counts(Selection())}
        # A name goes onto the command line as it is, where a shell would act on some characters.
        return [name for name in names if shlex.quote(name) == name and name[0] != "-"]
    return ()
