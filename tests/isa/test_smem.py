import pytest

from mmatune.isa.smem import MAX_BOX, OperandTile


def test_the_descriptor_of_a_k_major_tile():
    assert OperandTile(128, 64, 2, 128, True).descriptor | 0x400 >> 4 == 0x4000004000010040


def test_an_offset_crosses_slabs():
    assert OperandTile(128, 64, 2, 64, True).offset(64, 48) == 8192 + 64 * 64 + 32
    assert OperandTile(128, 64, 2, 128, False).offset(64, 16) == 64 * 128 + 2048


@pytest.mark.parametrize("k_major", [True, False])
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize(("rows", "depth"), [(64, 64), (448, 64), (320, 512)])
def test_boxes_tile_the_operand_without_gaps(rows, depth, swizzle, k_major):
    tile = OperandTile(rows, depth, 2, swizzle, k_major)
    box_bytes = tile.box[0] * tile.box[1] * 2
    assert max(tile.box) <= MAX_BOX
    assert box_bytes % (8 * tile.width) == 0
    assert tile.copies * box_bytes == tile.nbytes
