from ptqflow.backends.times import CPU_TIMES


def test_an_edit_of_the_time_table_reruns_quantize_and_nothing_before_it(quick):
    CPU_TIMES.save(quick.root / "times.json", "a device")
    quick.edit("params.yaml", "profile: null", "profile: times.json")
    assert quick.repro("quantize") == ["quantize"]
    quick.edit("times.json", '"kernel": ', '"kernel": 1')
    assert quick.repro("quantize") == ["quantize"]
    quick.edit("times.json", '"kernel": ', '"kernel": -')
    assert "times.json cannot be used: kernel is -" in quick.run("dvc", "repro", ok=False)
