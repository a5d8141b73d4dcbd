"""What a seed chooses. Each kind of fault is off in some worlds, so that none masks another."""

from dataclasses import dataclass

_RELOADABLE = (
    *("max_pause", "call_timeout", "poll", "budget", "pause_mode"),
    *("margin", "fair_share", "evict_after", "max_time"),
)


@dataclass
class Scenario:
    # The agent's config, which a reload changes.
    max_pause: int
    cooldown: float
    call_timeout: float
    poll: float
    margin: float
    fair_share: float
    evict_after: float
    budget: float | None
    pause_mode: str
    max_time: float | None
    # What is not known about AMPerf.
    success_words: str
    refusal_exit: int
    paused_words: str | None  # None where there is no --status
    status_lag: float
    pause_while_paused: str
    idle_resume: str
    idle_resume_cools: bool
    expiry_cools: bool
    # How people use it.
    gpus_per_request: tuple
    work_seconds: tuple
    # Shares, and events an hour.
    naming_gpus: float
    bad_calls: float
    bad_clients: float
    crashes_in_a_step: float  # or in a call
    clients: float
    outsiders: float
    crashes: float
    freezes: float
    shutdowns: float
    disk_faults: float
    vanishings: float
    holds: float
    plans: float  # of a hold
    reloads: float

    @property
    def full_window(self):
        return min(self.max_pause, self.budget or self.max_pause) - self.margin

    def edit_config(self, random):
        other = draw(random)
        for key in random.sample(_RELOADABLE, random.choice((1, 1, 3, len(_RELOADABLE)))):
            setattr(self, key, getattr(other, key))


def draw(random):
    def pick(*choices):
        return random.choice(choices)

    return Scenario(
        max_pause=pick(600, 600, 600, 120),
        cooldown=60,
        call_timeout=pick(10, 10, 20),
        # Mostly longer than the default, which leaves more unseen and takes fewer idle steps.
        poll=pick(15, 60, 180, 180, *[600] * 6),
        margin=pick(10, 10, 7.5),
        fair_share=pick(120, 30),
        evict_after=pick(60, 60, 10),
        budget=pick(None, None, None, 300, 900, 1800),
        pause_mode=pick("never", "always", "always", *["auto"] * 9),
        max_time=pick(None, None, None, None, 45, 400),
        success_words=pick("profmetric {}d", "profmetric {}d", "OK", "操作成功", ""),
        refusal_exit=pick(0, 1),
        paused_words=pick(None, None, "Paused", "Paused", "Not collecting", "State: 2"),
        status_lag=pick(0, 0, 0.4, 4),
        pause_while_paused=pick("refused", "refused", "refused obscurely", "ignored", "restarted"),
        idle_resume=pick("accepted", "refused", "refused obscurely"),
        idle_resume_cools=pick(False, True),
        expiry_cools=pick(False, True),
        gpus_per_request=pick((1,), (1, 1, 1, 2, 2, 4, 8)),
        work_seconds=pick((2, 20, 20, 200, 1000), (2, 20, 20, 200, 1000), (200, 1000)),
        naming_gpus=pick(0, 0.5, 0.9, 1, 1),
        bad_calls=pick(0, 0.02, 0.1, 0.4),
        bad_clients=pick(0, 0.1, 0.5),
        crashes_in_a_step=pick(0, 0, 0.01, 0.05),
        clients=pick(1, 1, 2, 2, 4, 12),
        outsiders=pick(0, 0, 0.2, 1),
        crashes=pick(0, 0.2, 2),
        freezes=pick(0, 0, 1),
        shutdowns=pick(0, 0, 0.5),
        disk_faults=pick(0, 0, 1),
        vanishings=pick(0, 0, 0, 0.3),
        holds=pick(0, 0, 0.2, 1),
        plans=pick(0, 0, 0.5, 2),
        reloads=pick(0, 0, 0.5, 2),
    )
