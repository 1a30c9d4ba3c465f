"""frameworks.from_numpy(). With no GPU, Paddle's route to one is run on a CPU tensor that passes for one."""

import numpy as np
import pytest

from fd_attention.runtime import frameworks

ARRAYS = [
    np.int32([7]), np.int64([2**60 + 1]), np.float32([0.1]), np.zeros((0, 1), np.int32),
    np.array([[True, False]]), np.arange(12, dtype=np.int32).reshape(3, 4).T,
]  # fmt: skip


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: f"{array.dtype}{array.shape}")
def test_an_upload_is_an_exact_copy_on_the_device_of_its_model(cpu_or_gpu, array):
    like, source = cpu_or_gpu.tensor(np.zeros(2, np.float16)), array.copy("K")
    tensor = frameworks.from_numpy(like, source)
    source[...] = 0
    np.testing.assert_array_equal(cpu_or_gpu.numpy(tensor), array, strict=True)
    assert str(frameworks._framework(tensor)[1]) == str(frameworks._framework(like)[1])


@pytest.fixture
def paddle_calls(monkeypatch):
    """What is asked of Paddle for a tensor on a GPU."""
    paddle, calls = pytest.importorskip("paddle"), []
    tensor, copy = paddle.tensor, paddle.Tensor.copy_
    monkeypatch.setattr(frameworks, "on_gpu", lambda like: True)
    monkeypatch.setattr(frameworks, "is_capturing", lambda like: False)
    monkeypatch.setattr(
        paddle, "tensor", lambda a, device: (calls.append(device), tensor(a, device=device))[1]
    )
    monkeypatch.setattr(
        paddle.Tensor,
        "copy_",
        lambda a, b, blocking: (calls.append({"blocking": blocking}), copy(a, b, blocking)),
    )
    return paddle.zeros([2]), calls


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: f"{array.dtype}{array.shape}")
def test_paddle_uploads_by_a_copy_on_the_current_stream(paddle_calls, array):
    like, calls = paddle_calls
    np.testing.assert_array_equal(frameworks.from_numpy(like, array).numpy(), array, strict=True)
    assert [str(call) for call in calls] == ["cpu", "{'blocking': False}"]


def test_a_capture_refuses_an_upload_which_its_replays_would_read_from_freed_memory(
    paddle_calls, monkeypatch
):
    monkeypatch.setattr(frameworks, "is_capturing", lambda like: True)
    with pytest.raises(ValueError, match="before the capture"):
        frameworks.from_numpy(paddle_calls[0], ARRAYS[0])


def test_an_upload_waits_its_turn_on_a_busy_stream(gpu):
    like, seen = gpu.tensor(np.zeros(2, np.float16)), []
    with gpu.busy_side_stream():
        for step in range(8):  # each upload may take the memory of the one before
            seen.append(frameworks.from_numpy(like, np.full(4, step, np.int32)) + 0)
    assert [gpu.numpy(x).tolist() for x in seen] == [[step] * 4 for step in range(8)]
