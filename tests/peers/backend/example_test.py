from examples import torch_model


def test_it_trains_exports_and_reloads(tmp_path):
    trained, reloaded = torch_model.run("mtia", tmp_path / "digits.krg", epochs=4)
    assert trained > 0.9 and reloaded == trained
