from tests import chaos


def test_a_run_whose_every_process_is_killed_and_stopped_ends_as_an_unbroken_one(tmp_path, tiny_folder):
    config = chaos.write_config(tmp_path, tiny_folder, steps=45)
    chaos.run_with_faults(config, tmp_path / "run", chaos.FAULTS, seed=1)
    assert chaos.audit(config, tmp_path / "run")["trained"] == 90
    apart, moved = chaos.against_an_unbroken_run(config, tmp_path / "run")
    assert apart < chaos.ROUNDING < moved / 100
