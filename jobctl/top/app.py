"""The Textual application: it takes keys, keeps two feeds running, and redraws."""

import asyncio
import gc
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.widget import Widget

from jobctl.errors import UsageError
from jobctl.top import drawing, keys, layout
from jobctl.top.drawing import TABS, OpenPage
from jobctl.top.feed import Feed
from jobctl.top.launcher import Launcher
from jobctl.top.pages import Page, Request, Row, Topic, Words
from jobctl.top.run_command import run_command

_OF_THE_OVERVIEW = (Topic.NAMES, Topic.CHECK)


class _Canvas(Widget):
    """Fills the screen with what the app draws."""

    def render(self) -> Text:
        assert isinstance(self.app, Top)
        return Text("\n", no_wrap=True).join(self.app.draw())


class Top(App[None]):
    """`jobctl top`. One feed has the status and the names, and the other has any other page."""

    ENABLE_COMMAND_PALETTE = False
    CSS = "_Canvas { height: 100%; text-wrap: nowrap; }"

    def __init__(self, launchers: Sequence[Launcher], interval: float, is_read_only: bool) -> None:
        super().__init__(ansi_color=True)
        self.theme = "ansi-dark"
        self._launchers, self._interval = list(launchers), interval
        self._is_read_only = is_read_only
        self._actions = keys.actions(is_read_only)
        self._canvas = _Canvas()
        self._trail = [OpenPage(Request(Topic.NAMES))]
        self._feed_tasks: list[asyncio.Task[None]] = []
        self._is_typing = False
        self._message = ""
        self._has_read = False
        self.overview = self.detail = Feed(launchers[0], interval, self._on_read)
        self.error: BaseException | None = None  # what ended the view, for the command to report

    def compose(self) -> ComposeResult:
        yield self._canvas

    async def on_mount(self) -> None:
        await self.action_reload()
        self.set_interval(0.5, self._canvas.refresh)  # for the ages
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.exit)

    async def on_unmount(self) -> None:
        await self._stop_feeds()

    def _handle_exception(self, error: Exception) -> None:
        """End the view. Textual's own report would print local variables, and so secrets."""
        self.error = self.error or error
        self.exit()

    async def _stop_feeds(self) -> None:
        for task in self._feed_tasks:
            task.cancel()
        await asyncio.gather(*self._feed_tasks, return_exceptions=True)

    async def _run_feed(self, feed: Feed) -> None:
        try:
            await feed.run()
        except Exception as error:
            self._handle_exception(error)

    def _on_read(self) -> None:
        self._has_read = self._has_read or self.overview.page is not None
        failure = self.overview.failure
        is_misused = failure and failure.exit_code == UsageError.exit_code
        # Waiting will not mend wrong settings, and there is no other profile to switch to.
        if failure and is_misused and not self._has_read and len(self._launchers) == 1:
            self._handle_exception(UsageError(failure.text))
        self._canvas.refresh()

    # What is on the screen

    @property
    def _opened(self) -> OpenPage:
        return self._trail[-1]

    @property
    def _feed(self) -> Feed | None:
        """The feed of the page that is open."""
        topic = self._opened.request.topic
        if topic is Topic.KEYS:
            return None
        return self.overview if topic in _OF_THE_OVERVIEW else self.detail

    @property
    def _page(self) -> Page | None:
        return self._feed.page if self._feed else keys.page(self._is_read_only)

    @property
    def _row(self) -> Row | None:
        """The row that a key would act on."""
        opened, page = self._opened, self._page
        if opened.request.topic is Topic.JOB:
            return opened.opened_from
        if not (page and page.rows) or opened.request.topic is Topic.CHECK:
            return None
        rows = opened.rows(page)
        return rows[opened.at] if rows else None

    @property
    def _commands(self) -> Mapping[str, Words | str]:
        return row.commands if not self._is_read_only and (row := self._row) else {}

    def draw(self) -> list[Text]:
        """Return the lines of the screen."""
        width, height = max(20, self.size.width), self.size.height
        own = self.detail if self._feed is self.detail else None
        lines = drawing.heading(self.overview, self._launchers[0].profile, width)
        lines.append(drawing.tabs(self._trail, drawing.freshness(own) if own else Text(), width))
        footer = self._footer(width)
        body = drawing.body(self._opened, self._page, own, width, height - len(lines) - len(footer))
        if self._feed and self._feed.is_old:
            body = [Text(line.plain, "dim") for line in body]
        return lines + body + footer

    def _footer(self, width: int) -> list[Text]:
        opened, row = self._opened, self._row
        if self._is_typing:
            return [layout.line(f"/{opened.text}█")]
        if self._message:
            return layout.paragraph(self._message, "bold yellow", width, 2)
        hints = [("Esc", f"clear /{layout.line(opened.text)}")] if opened.text else []
        if len(self._trail) > 1 and not opened.text:
            hints.append(("Esc", "back"))
        if opened.request.topic is Topic.JOB:
            hints.append(("v", "hide payload" if opened.request.with_payload else "show payload"))
        elif row and row.opens:
            hints.append(("Enter", "open"))
        hints += ((keys.CHANGE_KEYS[name], name) for name in self._commands)
        if len(self._launchers) > 1:
            hints.append(("s", "profile"))
        always = drawing.key_hints([("/", "filter"), ("?", "keys"), ("q", "quit")])
        return [layout.spread(drawing.key_hints(hints), always, width)]

    # Keys

    async def on_key(self, event: events.Key) -> None:
        self._message = ""
        if self._is_typing:
            self._type(event)
        elif action := self._actions.get(event.key):
            await self.run_action(action)
        if self._feed:
            self.detail.follow(self._opened.request if self._feed is self.detail else None)
        self._canvas.refresh()

    def on_paste(self, event: events.Paste) -> None:
        if self._is_typing:
            self._opened.text += event.text.strip()

    def _type(self, event: events.Key) -> None:
        """Edit the filter. Textual's Input would get the focus too late for fast typing."""
        opened = self._opened
        if event.key in ("enter", "escape"):
            self._is_typing = False
            self._keep_filter(opened.text if event.key == "enter" else "")
        elif event.key == "backspace":
            opened.text = opened.text[:-1]
        elif event.is_printable:
            opened.text += event.character or ""

    def _keep_filter(self, text: str) -> None:
        opened = self._opened
        opened.text = text
        if opened.request.topic is Topic.JOBS and text != opened.request.text:
            # Only one page is here, so the reader has to filter the rest.
            opened.request = replace(opened.request, text=text, page=0)

    def action_filter(self) -> None:
        self._is_typing = True

    def action_move(self, steps: int) -> None:
        self._opened.move(steps)

    def action_move_screens(self, screens: int) -> None:
        self._opened.move(screens * self._opened.per_screen)

    def action_jump(self, direction: int) -> None:
        self._opened.move(direction * sys.maxsize)

    def action_page(self, step: int) -> None:
        opened, page = self._opened, self._page
        can_turn = bool(page and page.has_more) if step > 0 else opened.request.page > 0
        if can_turn:
            opened.request = replace(opened.request, page=opened.request.page + step)
            opened.move(-sys.maxsize)

    def action_tab(self, number: int) -> None:
        self._trail = [OpenPage(Request(TABS[number]))]

    def action_next_tab(self, step: int) -> None:
        self.action_tab((TABS.index(self._trail[0].request.topic) + step) % len(TABS))

    def action_open(self) -> None:
        if (row := self._row) and row.opens and self._opened.request.topic is not Topic.JOB:
            self._trail.append(OpenPage(replace(row.opens, width=self.size.width), row))

    def action_go_back(self) -> None:
        if self._opened.text:
            self._keep_filter("")
        elif len(self._trail) > 1:
            self._trail.pop()

    def action_keys(self) -> None:
        if self._opened.request.topic is Topic.KEYS:
            self._trail.pop()
        else:
            self._trail.append(OpenPage(Request(Topic.KEYS, "keys")))

    def action_payload(self) -> None:
        opened = self._opened
        if opened.request.topic is Topic.JOB:
            opened.request = replace(opened.request, with_payload=not opened.request.with_payload)

    async def action_next_profile(self) -> None:
        if len(self._launchers) == 1:
            self._message = "The settings have no other profile."
            return
        self._launchers.append(self._launchers.pop(0))
        self._trail = [OpenPage(self._trail[0].request)]
        await self.action_reload()

    async def action_reload(self) -> None:
        """Start new feeds, whose readers import the code again."""
        await self._stop_feeds()
        self.overview = Feed(self._launchers[0], self._interval, self._on_read)
        self.detail = Feed(self._launchers[0], self._interval, self._on_read)
        self.overview.follow(Request(Topic.NAMES))
        feeds = (self.overview, self.detail)
        self._feed_tasks = [asyncio.create_task(self._run_feed(feed)) for feed in feeds]

    def action_change(self, key: str) -> None:
        """Suspend the view, and run the row's command for this key."""
        offered = (words for name, words in self._commands.items() if keys.CHANGE_KEYS[name] == key)
        words = next(offered, f"{key} does nothing on this row. ? lists where it works.")
        if isinstance(words, str):
            self._message = words
            return
        with self.suspend():
            run_command(self._launchers[0], words)
        self.overview.expire()
        self.detail.expire()

    def action_help_quit(self) -> None:
        """Quit on Ctrl-C, where Textual would only name another key."""
        self.exit()


def run(launchers: Sequence[Launcher], interval: float, is_read_only: bool) -> None:
    """Show the view until the user quits. Raises the error that ended it, if one did."""
    # Drawing makes cycles, which the pace that suits other commands would let pile up.
    gc.set_threshold(5_000, 5, 5)
    app = Top(launchers, interval, is_read_only)
    # With no mouse, the terminal's own selection copies an id.
    app.run(mouse=False)
    if app.error:
        raise app.error
