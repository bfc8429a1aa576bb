from tests.chaos import Chaos


def test_every_task_has_one_outcome_whatever_is_killed(tmp_path):
    chaos = Chaos(tmp_path, seed=5)
    assert chaos.run(60) >= 200
    assert chaos.faults["kill worker"] and chaos.faults["cut links"]
