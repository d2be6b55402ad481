"""Two laptops that share a store, and nothing else."""

from pathlib import Path

from tests.support.command import jobctl


class Machine:
    """Runs jobctl with a journal, and so archives, in a folder of its own."""

    def __init__(self, name):
        self.journal = Path(name, "journal.jsonl").absolute()

    def __call__(self, *words, **options):
        return jobctl(*words, "--journal", self.journal, **options)

    def change(self, *words):
        return self(*words, "--yes", "--json").json

    def runs(self, *filters):
        return self("history", "--json", *filters).json["runs"]
