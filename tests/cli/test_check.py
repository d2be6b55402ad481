import os
import re
import socket
import stat
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from jobctl.model import State
from jobctl.operations.check_metrics import METRICS
from tests.contract.shortcuts import emails
from tests.support.command import installed, jobctl
from tests.support.servers import ROOT, free_port, program


def samples(path):
    return {
        (sample.name, *(value for key, value in sample.labels.items() if key != "check")): (
            sample.value
        )
        for family in text_string_to_metric_families(Path(path).read_text())
        for sample in family.samples
    }


def test_the_first_line_is_a_nagios_status_with_performance_data(queue):
    queue.add(State.QUARANTINED, "a|b\nc", emails(2))

    result = jobctl("check", "--quiet")

    summary, data = result.out.splitlines()[0].split(" | ")
    assert (result.code, summary) == (2, "JOBCTL CRITICAL - 2 jobs quarantined (a\\x7cb\\nc)")
    assert "quarantined=2;;0;0" in data.split()
    assert all(re.fullmatch(r"[a-z-]+=(\d+s?|U);\d*;\d*;0", each) for each in data.split())


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ([], 0),
        (["--warn", "dead=3"], 0),
        (["--warn", "DEAD = 2"], 1),
        (["--warn", "dead=1", "--crit", "dead=2"], 2),
        (["--warn", "dead=2", "other-name"], 0),
        *((["--warn", bad], 3) for bad in ("dead", "dead=many", "deaf=1", "oldest-ready=soon")),
        (["--bogus"], 3),
        (["--state", "bogus"], 3),
        (["--registry", "no_such_module:registry"], 3),
        (["--crit", "will-fail=0"], 3),
    ],
)
def test_limits_alert_above_their_value_and_wrong_usage_is_unknown(queue, flags, code):
    queue.add(State.DEAD, "send-email", emails(3))

    result = jobctl("check", *flags)

    assert result.code == code
    assert result.out.startswith(f"JOBCTL {['OK', 'WARNING', 'CRITICAL', 'UNKNOWN'][code]} - ")


def test_a_name_with_limits_of_its_own_is_left_out_of_the_total(queue):
    Path("jobctl.toml").write_text(
        '[check]\nwarn = { dead = 0 }\n[check.names."noisy"]\ncrit = { dead = 5 }'
    )
    queue.add(State.DEAD, "noisy", emails(5))
    assert jobctl("check").code == 0
    queue.add(State.DEAD, "send-email", emails(1))
    assert jobctl("check").code == 1
    assert jobctl("check", "--warn", "dead=1").code == 0
    queue.add(State.DEAD, "noisy", emails(1))
    assert jobctl("check").code == 2


def test_asking_for_a_warning_replaces_the_default_critical(queue):
    queue.add(State.QUARANTINED, "send-email", emails(1))

    assert jobctl("check", "--warn", "quarantined=0").code == 1


def test_the_textfile_is_valid_readable_and_changes_when_the_check_fails(queue, registry):
    name = 'odd "name"\\\n'
    queue.add(State.READY, name, emails(2))
    umask = os.umask(0o077)
    try:
        jobctl("check", "--prometheus", "jobs.prom")
    finally:
        os.umask(umask)

    good = samples("jobs.prom")
    assert good["jobctl_jobs", "ready", "1", name] == 2
    assert good["jobctl_verdict_jobs", "no-handler"] == 2
    assert ("jobctl_oldest_ready_age_seconds", name) in good
    assert good["jobctl_check_success",] == 1
    assert stat.S_IMODE(Path("jobs.prom").stat().st_mode) == 0o644
    with open("jobs.prom") as file:
        subprocess.run([program("promtool"), "check", "metrics"], stdin=file, check=True)

    down = f"redis://127.0.0.1:{free_port()}"
    assert jobctl("check", "--prometheus", "jobs.prom", "--url", down).code == 2
    bad = samples("jobs.prom")
    assert (bad["jobctl_check_success",], bad["jobctl_check_status",]) == (0, 2)
    assert bad["jobctl_check_timestamp_seconds",] > good["jobctl_check_timestamp_seconds",]
    assert jobctl("check", "--prometheus", "jobs.prom", "--since", "never").code == 3
    assert samples("jobs.prom")["jobctl_check_status",] == 3
    assert jobctl("check", "other", "--prometheus", "missing/jobs.prom").code == 3


@pytest.mark.parametrize("scheme", ["redis", "postgresql"])
def test_a_store_that_hangs_is_critical(scheme):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"{scheme}://127.0.0.1:{silent.getsockname()[1]}"
        result = installed("check", "--url", url, "--timeout", "2s", "--prometheus", "jobs.prom")

    assert result.code == 2
    assert result.out.startswith("JOBCTL CRITICAL - No answer within")
    assert samples("jobs.prom")["jobctl_check_success",] == 0


def test_a_registry_that_hangs_cannot_outlast_the_timeout(queue):
    Path("slow.py").write_text("import time; time.sleep(1000)")

    result = installed("check", "--registry", "slow:registry", "--timeout", "3s")

    assert result.code == 2
    assert result.out.startswith("JOBCTL CRITICAL - No answer within")


def test_the_alert_rules_pass_their_own_tests():
    rules = ROOT / "tests/cli/alerts_test.yml"
    done = subprocess.run([program("promtool"), "test", "rules", rules], capture_output=True)

    assert done.returncode == 0, done.stdout + done.stderr


def test_a_retrying_job_that_found_no_handler_needs_attention_now(queue, request):
    [job_id] = queue.add(State.RETRYING, "send-email", emails(1), error="No handler: send-email")
    queue.add(State.RETRYING, "send-email", emails(2), error="TimeoutError")

    job = jobctl("show", job_id, "--json").json["job"]
    checked = jobctl("check", "--json")

    assert (job["state"], job["reason"]) == ("retrying", "no-handler")
    assert (checked.code, checked.json["metrics"]["will-fail"]) == (2, 1)
    for words in (["status"], ["quarantine", "list"]):
        assert "1 retrying job found no handler (send-email)" in jobctl(*words).text
    request.getfixturevalue("registry")
    assert jobctl("check").code == 0


def test_the_help_names_every_metric():
    words = set(re.findall(r"[a-z-]+", re.sub(r"-\n\s+", "-", jobctl("check", "--help").out)))

    assert set(METRICS) - set(State) - words == set()
