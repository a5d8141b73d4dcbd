"""The config file, as people really write it."""

import re

import pytest

from dsw_agent.daemon import config
from dsw_agent.errors import UsageError
from support.tools import cli

SAMPLE = "# Kommentar: größer\namperf:\n  max_pause: 5m  # five\n  pause: always\nretention: 7d\n"
# Each list holds the one before it nine times: 9 ** 12 words, if it were written out.
ALIASES = "[&a0 [x], {}]".format(
    ", ".join(f"&a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12))
)


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "agent.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return config.load(path)

    return load


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE,
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", "\r"),
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        f"---\n{SAMPLE}...\n",
        '{"amperf": {"max_pause": 300, "pause": "Always"}, "retention": "168h"}',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(load, content):
    loaded = load(content)
    assert (loaded.amperf.max_pause, loaded.amperf.pause) == (300, "always")
    assert loaded.retention == 7 * 86400


@pytest.mark.parametrize(
    "content", ["", "\n", "# nothing\n", "\ufeff", "---\n", "amperf:\nslots:\n"]
)
def test_a_file_that_says_nothing_gives_the_defaults(load, content):
    assert load(content) == config.load(None)


def test_the_defaults_are_the_platforms_limits():
    rules = config.load(None).rules
    assert (rules.max_pause_seconds, rules.cooldown_seconds, rules.margin_seconds) == (600, 60, 10)
    assert (rules.full_window_seconds, rules.gap_budget_seconds) == (590, None)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("null", None),
        ("off", None),
        ("9000", "127.0.0.1:9000"),
        (":9000", "0.0.0.0:9000"),
        ("'[::1]:9000'", "[::1]:9000"),
        ("localhost:10", "localhost:10"),
    ],
)
def test_an_address_is_read_as_typed(load, text, address):
    listen = load(f"metrics:\n  listen: {text}\n").metrics.listen
    assert (listen and str(listen)) == address


def test_a_leading_zero_is_not_octal(load):
    assert load("amperf: {cooldown: 060}").amperf.cooldown == 60


def test_a_relative_path_is_relative_to_the_file(load, tmp_path):
    assert load("state_dir: state").state_dir == tmp_path / "state"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("amperf:\n  max_pause: 10:00", "line 2: amperf.max_pause: '10:00' is not a duration"),
        ("amperf:\n  pause: off", "amperf.pause: 'off' is not allowed: give auto, always or never"),
        ("amperf:\n  max_pause: 601", "whole seconds from 1s to 600s"),
        ("amperf:\n  max_pause: 20.5", "whole seconds"),
        ("amperf:\n  cooldown: -1", "'-1' is not a duration"),
        ("amperf:\n  poll: 0", "amperf.poll: '0' is too short"),
        ("amperf:\n  poll:", "amperf.poll has no value"),
        ("amperf:\n  poll: [1, 2]", "amperf.poll takes one value"),
        ("amperf:\n  max_pause: 6s", "max_pause (6s) must be longer than slots.margin (10s)"),
        ("amperf:\n  max_gap_per_hour: 5", "max_gap_per_hour (5s) must be longer"),
        ("amperf:\n  max_gap_per_hour: 2h", "give 1h at most"),
        ("slots:\n  max_time: 0", "slots.max_time: '0' is too short"),
        ("slots:\n  evict_after: 1", "must be at least slots.margin"),
        ("retention: 1d\nretention: 2d", "line 2: retention is given twice"),
        ("slots: {margin: 1}\nslots: {margin: 2}", "slots is given twice"),
        ("amperf:\n  cooldwon: 1", "The nearest is `cooldown` under `amperf:`"),
        ("margin: 1", "The nearest is `margin` under `slots:`"),
        ("amperf.pause: never", "The nearest is `pause` under `amperf:`"),
        ("metrics: off", "metrics holds 'off'"),
        ("metrics:\n  listen: 1.2.3.4:99999", "is not an address"),
        ("socket_group: no-such-group", "is not a group here"),
        (f"socket: /{'x' * 200}", "Linux allows 107 bytes"),
        ('socket: "a\\0b"', "invisible character"),
        ("- a\n- b", "the file holds a list"),
        ("amperf:\n\tpause: never", "Use spaces, not tabs"),
        ("retention:\xa01d\nslots: {}", "no-break spaces"),
        ("retention: 1d\n---\nretention: 2d", "not valid YAML"),
        ("# größer".encode("latin-1"), "UTF-8"),
        ("retention: 90", "'90' would be seconds: give a unit, such as 90d"),
        ("retention: '86399.5'", "would be seconds"),
        ("retention: 6M", "would be minutes: give 180d for months, or 360s"),
        pytest.param("[" * 500_000, "nested over 8 deep", id="deep"),
        pytest.param(f"? {'[' * 250}{']' * 250}\n: 1", "nested over 8 deep", id="deep key"),
        pytest.param(f"? {ALIASES}\n: 1", "a key must be a name", id="aliases as a key"),
        pytest.param(f"retention: {ALIASES}", "takes one value", id="aliases as a value"),
        pytest.param("- a\n" * 200_000, "too many entries", id="many"),
        pytest.param(f"? {'k' * 5000}\n: 1", "over 4096 characters", id="huge key"),
        pytest.param(f"? {'k' * 4000}\n: 1", "The nearest is", id="long key"),
        pytest.param(f"retention: {'9x' * 2000}", "not a duration", id="long value"),
        pytest.param(f"retention: *{'a' * 4000}", "undefined alias", id="long alias"),
        pytest.param("#" * 2_000_000, "over 1 MiB", id="huge"),
    ],
)
def test_a_wrong_value_is_refused_by_name_in_one_line(load, content, words):
    with pytest.raises(UsageError) as refusal:
        load(content)
    assert words in str(refusal.value)
    assert "\n" not in str(refusal.value) and len(str(refusal.value)) < 450


@pytest.mark.parametrize(("text", "seconds"), [("86400", 86400), ("90s", 90), ("90m", 5400)])
def test_a_retention_whose_unit_is_clear_is_taken(load, text, seconds):
    assert load(f"retention: {text}").retention == seconds


@pytest.mark.parametrize("amperfd", ["/run/amperf/bin/amperf", "/bin", "agent.yaml"])
def test_check_fails_if_the_config_names_an_amperfd_that_is_no_program(tmp_path, amperfd):
    (path := tmp_path / "agent.yaml").write_text(f"amperf: {{path: {amperfd}}}")
    refused = cli("serve", "--check", "--config", path)
    assert refused.returncode == 2 and "amperf.path: there is no program at" in refused.stderr


@pytest.mark.parametrize(("budget", "margin"), [(0, 10), ("1s", 10), (10.5, 10), (7.6, 7.5)])
def test_the_smallest_budget_that_a_refusal_suggests_is_accepted(load, budget, margin):
    def with_budget(value):
        return load(f"amperf: {{max_gap_per_hour: {value}}}\nslots: {{margin: {margin}}}")

    with pytest.raises(UsageError, match="dsw-agent hold") as refusal:
        with_budget(budget)
    assert (
        with_budget(re.search(r"give (\w+) to 1h", str(refusal.value))[1]).rules.full_window_seconds
        > 0
    )


def test_check_exits_2_on_a_bad_or_missing_file_and_0_on_a_good_one(tmp_path, monkeypatch):
    path = tmp_path / "agent.yaml"
    monkeypatch.setenv("DSW_AGENT_CONFIG", str(path))
    missing = cli("serve", "--check")
    assert missing.returncode == 2 and "No such file" in missing.stderr
    path.write_text("sockte: x")
    assert cli("serve", "--check").returncode == 2
    path.write_text(SAMPLE)
    assert cli("serve", "--check").returncode == 0
