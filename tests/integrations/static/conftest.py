import pytest


@pytest.fixture(autouse=True)
def on_cpu():
    paddle = pytest.importorskip("paddle")
    from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache
    from paddle.jit.sot.utils import min_graph_size_guard

    before = paddle.get_device()
    paddle.set_device("cpu")
    with min_graph_size_guard(0):  # SOT would run a small function eagerly
        yield
    paddle.set_device(before)
    OpcodeExecutorCache().clear()


@pytest.fixture
def convert(tmp_path):
    """convert(function, mode, inputs). A saved model takes any first axis of the `dynamic` inputs."""
    import paddle
    import static_model

    def converted(function, mode, inputs, dynamic=()):
        if mode in ("sot", "full_graph"):
            return paddle.jit.to_static(function, full_graph=mode == "full_graph", backend=None)
        shapes = [[None, *x.shape[1:]] if i in dynamic else x.shape for i, x in enumerate(inputs)]
        specs = [paddle.static.InputSpec(shape, x.dtype) for shape, x in zip(shapes, inputs, strict=True)]
        prefix = str(tmp_path / "model")
        paddle.jit.save(paddle.jit.to_static(function, specs, full_graph=True, backend=None), prefix)
        if mode == "loaded":
            return paddle.jit.load(prefix)
        predictor = static_model.predictor_of(prefix)
        return lambda *tensors: predictor.run(list(tensors))[0]

    return converted
