"""A manifest and a config of format 1 open, whole. The files in `format1` are never edited."""

import json
from pathlib import Path

from dsw_agent.daemon import config
from dsw_agent.profiling import manifest

STORED = Path(__file__).with_name("format1")


def test_the_manifest_keeps_every_field():
    stored, loaded = json.loads((STORED / "manifest.json").read_text()), manifest.load(STORED)
    for fields, segment in zip(stored.pop("segments"), loaded.segments, strict=True):
        assert {name: getattr(segment, name) for name in fields} == fields
    del stored["format"]
    assert {name: getattr(loaded, name) for name in stored} == stored


def test_the_config_keeps_every_key():
    loaded = config.load(STORED / "agent.yaml")
    amperf, slots = loaded.amperf, loaded.slots
    assert (str(loaded.socket), loaded.socket_group) == ("/run/profiling/agent.sock", 0)
    assert (str(loaded.state_dir), loaded.retention) == ("/var/lib/profiling", 30 * 86400)
    assert (loaded.metrics.listen.host, loaded.metrics.listen.port) == ("0.0.0.0", 9840)
    assert (str(amperf.path), amperf.pause) == ("/opt/amperf/amperfd", "always")
    assert (amperf.max_pause, amperf.cooldown, amperf.max_gap_per_hour) == (300, 90, 900)
    assert (amperf.call_timeout, amperf.poll) == (20, 0.5)
    assert (slots.margin, slots.fair_share, slots.evict_after) == (5, 90, 45)


def test_the_second_releases_config_keeps_its_new_key():
    assert config.load(STORED.with_name("format2") / "agent.yaml").slots.max_time == 1800
