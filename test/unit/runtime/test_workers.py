"""How many threads a model gets, and when it uses them."""

import pytest

from scaledmm.runtime import workers


@pytest.mark.parametrize(("quota", "expected"), [("max 100000", 3), ("150000 100000", 2), (None, 3)])
def test_the_default_is_the_allowed_physical_cores_within_the_quota(quota, expected, tmp_path, monkeypatch):
    for cpu in range(8):
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    if quota:
        (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(workers, "_CPUS", tmp_path)
    monkeypatch.setattr(workers, "_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1, 2, 4, 5})
    assert workers.count(None) == expected


@pytest.mark.parametrize(
    ("on_workers", "inline", "expected"),
    [(40e-6, 5e-6, "WIIIII"), (100e-6, 400e-6, "WIIIWW"), (5e-3, 9e-3, "WWWWWW")],
    ids=["tiny", "short but parallel", "long"],
)
def test_only_short_calls_try_the_callers_thread_and_the_faster_way_stays(on_workers, inline, expected):
    race, taken = workers.CallTimes(), ""
    for _ in expected:
        taken += "I" if race.inline else "W"
        race.record(race.inline, inline if race.inline else on_workers)
    assert taken == expected
