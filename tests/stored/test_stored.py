"""What earlier releases stored still means the same."""

from pathlib import Path

import numpy as np
import pytest
from assertions import assert_same_bits

paddle = pytest.importorskip("paddle")

from fd_attention.transfer import _ticket  # noqa: E402

from . import samples  # noqa: E402

V1 = Path(__file__).with_name("v1")


@pytest.fixture(autouse=True)
def on_cpu():
    with paddle.device.device_guard("cpu"):
        yield


@pytest.mark.parametrize("name", samples.MODELS)
def test_a_saved_model_gives_what_it_gave(name):
    function, inputs = samples.MODELS[name]
    loaded, eager = inputs(), inputs()
    got = paddle.jit.load(str(V1 / name))(*loaded[:-1], *loaded[-1])
    np.testing.assert_allclose(got.numpy(), np.load(V1 / "results.npz")[name], atol=1e-5)
    function(*eager)
    for cache, want in zip(loaded[-1], eager[-1], strict=True):
        assert_same_bits(cache.numpy(), want.numpy())


def test_each_format_s_pages_have_the_same_bytes():
    stored, written = np.load(V1 / "pages.npz"), samples.pages()
    assert set(stored) == set(written)
    for name, pages in written.items():
        assert_same_bits(pages, stored[name], name)


def test_a_ticket_reads_the_same():
    def without_addresses(ticket):
        place = _ticket.read_place(ticket.place)
        return ticket._replace(
            place=place._replace(layers=[[part[1:] for part in layer] for layer in place.layers])
        )

    assert without_addresses(_ticket.decode("test", (V1 / "ticket").read_bytes())) == without_addresses(
        samples.ticket()
    )
