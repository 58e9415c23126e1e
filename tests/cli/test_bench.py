from pathlib import Path

import numpy as np
from PIL import Image

from secateur.runtime.profile import Profile


def test_a_profile_needs_no_model(cli):
    assert cli("bench --save-profile here.json --threads 3 --json").json["threads"] == 3
    assert Profile.read("here.json").threads == 3
    assert "here.json" in cli("bench --save-profile here.json").out


def test_a_profile_beside_a_latency(cli):
    for _ in range(2):
        result = cli("bench net.onnx --save-profile here --threads 1 --seconds 0.01 --json").json
    assert "median_ms" in result and Profile.read("here").cpu == result["cpu"]


def test_a_profile_never_replaces_a_model(cli):
    before = Path("net.onnx").read_bytes()
    assert "not a profile" in cli("bench --save-profile net.onnx").err
    assert Path("net.onnx").read_bytes() == before


def test_refusals(cli):
    assert cli("bench").status == 2
    assert "there is no folder" in cli("bench net.onnx --save-profile missing/here.json").err
    assert cli("bench missing.onnx --save-profile here.json").status == 1
    assert not Path("here.json").exists()


def test_an_image_with_options(cli):
    Image.fromarray(np.zeros((20, 30, 3), np.uint8)).save("black.png")
    result = cli("bench net.onnx black.png --fit letterbox --scale 1/255 --bgr --seconds 0.01 --json").json
    assert result["shapes"] == {"x": [1, 3, 8, 8]}
