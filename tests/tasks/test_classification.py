import numpy as np
import pytest
from nets import Net
from PIL import Image
from scoring import evaluated, saved

PROCESSOR = {"image_processor_type": "ViTImageProcessor", "size": 8, "do_normalize": False}


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("folders", [("n01440764", "n01443537"), ("thing 1", "thing 2")])
def test_a_model_with_a_background_class_takes_ids_or_its_own_names(folders, offset, tmp_path):
    net, weights = Net((3, 8, 8)), np.zeros((3, 1001))
    weights[0, 1] = weights[1, 2] = 1
    colours = net.op("Flatten", net.op("GlobalAveragePool", net.x))
    model = net.model(net.op("MatMul", colours, net.const(weights)))
    config = {"id2label": {n: f"thing {n}" for n in range(1001)}}
    path = saved(model, tmp_path / "model", config=config, preprocessor_config=PROCESSOR)
    for name, colour in zip(folders, ("red", "green"), strict=True):
        (tmp_path / "val" / name).mkdir(parents=True)
        Image.new("RGB", (9, 9), colour).save(tmp_path / "val" / name / "0.png")
    figures = evaluated(path, tmp_path / "val", scoring={"label_offset": offset}, recipe="auto")
    assert figures["float_top1"] == 100
