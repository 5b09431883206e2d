"""Commands do not import the large libraries that they do not use."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def list_imported_modules(code):
    script = f"{code}\nimport sys; print(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_pack_imports_no_torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = ["dataset=synthetic", "crop=none", "file=packed/train.rec"]
    modules = list_imported_modules(f"import faceprobe; faceprobe.run('pack', {overrides})")
    assert "torch" not in modules


def test_building_on_the_meta_device_imports_no_sympy():
    modules = list_imported_modules(
        "from faceprobe.models.backbones import mobilefacenet, vgg\n"
        "for network in mobilefacenet.MobileFaceNet(None), vgg.VGG16ImageNet(None):\n"
        "    assert all(parameter.is_meta for parameter in network.parameters())"
    )
    assert "sympy" not in modules
