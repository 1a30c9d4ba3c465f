"""The conversion of quantised pages to and from FastDeploy's own in-page order."""

import numpy as np
import pytest
from assertions import assert_same_bits

import fd_attention as fda


def _pages(width, seed=0):
    return np.random.default_rng(seed).integers(256, size=(2, 3, 2, 64, width), dtype=np.uint8)


@pytest.mark.parametrize(("token", "channel", "places"), [(9, 18, (1172, 1155)), (37, 75, (4807, 4345))])
def test_worked_examples_of_8_bits(token, channel, places):
    page = np.zeros((64, 128), np.uint8)
    page[token, channel] = 201
    for stock, place in zip(fda.pages_to_stock_order(page, page, "int8"), places, strict=True):
        assert (np.flatnonzero(stock).tolist(), stock.max()) == ([place], 201)


@pytest.mark.parametrize(
    ("token", "channel", "places"),
    [(9, 18, [(84, 0xB0), (579, 0x0B)]), (37, 75, [(2407, 0x0B), (2409, 0xB0)])],
)
def test_worked_examples_of_4_bits(token, channel, places):
    page = np.zeros((64, 64), np.uint8)
    page[token, channel // 2] = 0xB << 4 * (channel % 2)
    for stock, (place, byte) in zip(fda.pages_to_stock_order(page, page, "int4_zp"), places, strict=True):
        assert (np.flatnonzero(stock).tolist(), stock.max()) == ([place], byte)


def _stock_byte(a, b, row_bytes, packed):
    within = 4 * (b % 8 // 2) + 2 * (b // 8 % 2) + b % 2
    if packed:
        return (
            row_bytes * (16 * (a // 16) + 8 * (b // 32 % 2) + a % 8)
            + 32 * (b // 64)
            + 16 * (b // 16 % 2)
            + within
        )
    return (
        row_bytes * (16 * (a // 16) + 8 * (b // 16 % 2) + a % 8) + 32 * (b // 32) + 16 * (a // 8 % 2) + within
    )


@pytest.mark.parametrize("quant_type", ["cache_int8", "float8_e4m3fn", "block_wise_fp8", "cache_int4_zp"])
def test_every_code_of_every_page_lands_in_its_place(quant_type):
    packed = "int4" in quant_type
    plain, (t, d) = _pages(128 >> packed), np.indices((64, 128))
    stock = fda.pages_to_stock_order(*plain, quant_type)
    for ours, theirs, (a, b, columns) in zip(plain, stock, [(t, d, 128), (d, t, 64)], strict=True):
        found = theirs.reshape(3, 2, -1)[..., _stock_byte(a, b, columns >> packed, packed)]
        if packed:
            found, ours = found >> 4 * (a // 8 % 2) & 15, ours[..., t, d // 2] >> 4 * (d % 2) & 15
        assert (found == ours).all()


@pytest.mark.parametrize("pages", [slice(None), slice(0, 0), slice(0, 3, 2)], ids=["all", "none", "strided"])
@pytest.mark.parametrize(("quant_type", "width"), [("int8", 128), ("int4_zp", 64)])
def test_tensors_come_back_as_they_were(device, quant_type, width, pages):
    plain = _pages(width)
    tensors = [device.tensor(side)[pages] for side in plain]
    stock = fda.pages_to_stock_order(*tensors, quant_type)
    back = fda.pages_from_stock_order(*stock, quant_type)
    for side, want in enumerate(fda.pages_to_stock_order(*plain[:, pages], quant_type)):
        assert_same_bits(device.numpy(stock[side]), want)
        assert_same_bits(device.numpy(back[side]), plain[side, pages])
        assert_same_bits(device.numpy(tensors[side]), plain[side, pages])


@pytest.mark.parametrize("convert", [fda.pages_to_stock_order, fda.pages_from_stock_order])
@pytest.mark.parametrize(
    ("pages", "quant_type", "error", "message"),
    [
        (np.zeros((1, 2, 32, 128), np.uint8), "int8", ValueError, "pages of 64 tokens"),
        (np.zeros((1, 2, 64, 64), np.uint8), "int8", ValueError, "head_dim of 128"),
        (np.zeros((1, 2, 64, 128), np.uint8), "int4_zp", ValueError, r"must be \[..., 64, 64\]"),
        (np.zeros((1, 2, 64, 128), np.float16), "int8", TypeError, "key_pages has dtype float16"),
        (np.zeros((1, 2, 64, 128), np.uint8), "none", ValueError, "need no conversion"),
        (
            np.zeros((1, 2, 64, 128), np.uint8),
            "cache_int8_zp",
            ValueError,
            "'cache_int8_zp' is not supported",
        ),
        ([[0]], "int8", TypeError, "Paddle or torch tensor"),
    ],
)
def test_what_has_no_stock_order_is_refused(convert, pages, quant_type, error, message):
    with pytest.raises(error, match=message):
        convert(pages, pages, quant_type)
