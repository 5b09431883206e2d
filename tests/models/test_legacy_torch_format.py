import os
import pickle

import pytest
import torch
from torch import nn

from faceprobe import UserError
from faceprobe.models.weight_files import read_state_dict


def save_legacy(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.bool]
)
def test_tensors_and_views_round_trip(dtype, tmp_path):
    base = (torch.randn(4, 5, 6, generator=torch.manual_seed(0)) * 9).to(dtype)
    saved = nn.BatchNorm2d(3).state_dict(keep_vars=True) | {
        "base": base,
        "view": base[1:, ::2].permute(2, 0, 1),
        "empty": torch.zeros(0, 3, dtype=dtype),
    }
    path = save_legacy(saved, tmp_path / "a.pth")
    torch.testing.assert_close(read_state_dict(path), saved, rtol=0, atol=0)


def test_the_published_mobilefacenet_matches_torch_load(shared_directory):
    path = shared_directory / "models" / "mobilefacenet.pt"
    expected = torch.load(path, map_location="cpu", weights_only=False)
    torch.testing.assert_close(read_state_dict(path), expected, rtol=0, atol=0)


def test_code_in_the_file_does_not_run(tmp_path):
    class CreatesDirectoryOnLoad:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    with pytest.raises(UserError, match="more than tensors"):
        read_state_dict(save_legacy({"weight": CreatesDirectoryOnLoad()}, tmp_path / "a.pth"))
    assert not (tmp_path / "created").exists()


def test_a_file_truncated_at_any_length_is_rejected(tmp_path):
    content = save_legacy(nn.Linear(3, 2).state_dict(), path := tmp_path / "a.pth").read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match="damaged"):
            read_state_dict(path)


def test_a_storage_too_short_for_its_tensor_is_rejected(tmp_path):
    content = save_legacy({"weight": torch.ones(4)}, path := tmp_path / "a.pth").read_bytes()
    path.write_bytes(content[:-24] + (3).to_bytes(8, "little") + content[-16:-4])
    with pytest.raises(UserError, match="damaged"):
        read_state_dict(path)


@pytest.mark.parametrize("content", [pickle.dumps({"weight": [1]}), b"<html>Not found</html>"])
def test_a_file_of_another_format_is_rejected(content, tmp_path):
    (path := tmp_path / "a.pth").write_bytes(content)
    with pytest.raises(UserError, match="is not a state dict"):
        read_state_dict(path)
