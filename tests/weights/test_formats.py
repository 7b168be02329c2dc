import pytest
import torch
from safetensors.torch import load_file

from kimi_k3.ops.dispatch import choose_ops
from kimi_k3.weights.banks import MatrixBank
from kimi_k3.weights.formats import MXFP4, MXFP4_MAGNITUDES, PackedMatrix


def decoded_by_products(backend, matrix, rows_at_once):
    """The matrix as products see it: each row of the identity picks one column."""
    bank = MatrixBank.of([matrix])
    runs = torch.eye(bank.shape[1]).split(rows_at_once)
    return torch.cat(
        [choose_ops(backend).grouped_linear(rows, bank, torch.zeros(len(rows)).long(), None) for rows in runs]
    ).T


def test_real_rows_decode_exactly(reference):
    real = load_file(reference / "mxfp4_real_rows.safetensors")
    matrix = PackedMatrix(MXFP4, real["weight_packed"], real["weight_scale"])
    assert torch.equal(matrix.decode(), real["expected"].float())
    for rows_at_once in 1, 4, 500:
        assert torch.equal(decoded_by_products("cpu", matrix, rows_at_once), real["expected"].float())
    assert torch.equal(PackedMatrix.quantize(matrix.decode()).decode(), matrix.decode())


@pytest.mark.parametrize("rows_at_once", [1, 32])
def test_every_code_under_every_scale(backend, rows_at_once):
    scales = torch.tensor([*range(253), 255], dtype=torch.uint8)[:, None]  # 253 and 254 overflow float32
    codes = torch.tensor([*range(16), *reversed(range(16))], dtype=torch.uint8)
    matrix = PackedMatrix(MXFP4, (codes[::2] + 16 * codes[1::2]).repeat(len(scales), 1), scales)
    values = torch.tensor(
        [MXFP4_MAGNITUDES[code % 8] * (-1) ** (code // 8) for code in codes.tolist()], dtype=torch.float64
    )
    decoded = decoded_by_products(backend, matrix, rows_at_once)
    assert torch.equal(decoded[:-1].double(), values * 2.0 ** (scales[:-1].double() - 127))
    assert decoded[-1].isnan().all()


def test_quantizing_rounds_to_even_and_picks_the_stated_scale():
    weight = torch.zeros(4, 32)
    weight[0, :9] = torch.tensor([6.9, 0.25, 0.75, 1.25, -1.75, 2.5, 3.5, 5.0, -5.1])
    weight[1, 0], weight[2, 0] = 7.0, 1.0
    matrix = PackedMatrix.quantize(weight)
    assert matrix.scales.flatten().tolist() == [127, 128, 125, 0]
    assert matrix.decode()[0, :9].tolist() == [6, 0, 1, 1, -2, 2, 4, 4, -6]
    assert matrix.decode()[:, 0].tolist() == [6, 8, 1, 0]


@pytest.mark.parametrize(("weight", "message"), [(torch.ones(2, 40), "32"), (torch.full((2, 32), torch.nan), "NaN")])
def test_what_cannot_be_packed_is_refused(weight, message):
    with pytest.raises(ValueError, match=message):
        PackedMatrix.quantize(weight)
