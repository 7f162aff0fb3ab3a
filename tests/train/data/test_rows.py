import numpy as np
import pytest

from nybble.train.data.rows import Packer, StreamRows

END = 9


def test_worked_example():
    rows = [np.array([1, 2, END, 3, 4, 5], np.uint8), np.array([END, 0, END], np.uint8)]
    batch = Packer(batch_size=3, seq_len=5, end_token=END, mask_documents=True).pack(rows)
    assert batch.inputs.tolist() == [[1, 2, END, 3, 4], [END, 0, 0, 0, 0], [0] * 5]
    assert batch.targets.tolist() == [[2, END, -1, 4, 5], [-1, END, -1, -1, -1], [-1] * 5]
    assert batch.segment_ids.tolist() == [[1, 1, 1, 2, 2], [1, 2, -1, -1, -1], [-1] * 5]
    assert batch.positions.tolist() == [[0, 1, 2, 0, 1], [0] * 5, [0] * 5]
    assert np.array_equal(batch.segment_ids < 0, ~batch.is_token)
    assert {array.dtype for array in batch} == {np.dtype(np.int32)}


@pytest.mark.parametrize("seed", range(30))
def test_packing_agrees_with_a_walk_over_the_stream(seed):
    random = np.random.default_rng(seed)
    seq_len, end = int(random.integers(1, 12)), int(random.integers(4))
    stream = np.append(random.integers(4, size=random.integers(1, 60)), end)
    source = StreamRows(stream, seq_len)
    rows = [source[index] for index in range(len(source))]
    masked, plain = (Packer(len(rows) + 1, seq_len, end, mask).pack(rows) for mask in (True, False))

    expected, segment, position = [], 0, 0
    for index, token in enumerate(stream[:-1]):
        if index % seq_len == 0:
            segment, position = 1, 0
        expected.append((token, -1 if token == end else stream[index + 1], segment, position))
        segment, position = (segment + 1, 0) if token == end else (segment, position + 1)
    padding = masked.inputs.size - len(expected)
    assert seq_len <= padding < 2 * seq_len
    assert list(zip(*(array.flat for array in masked), strict=True)) == expected + [(0, -1, -1, 0)] * padding
    assert np.array_equal(plain.inputs, masked.inputs)
    assert list(plain.targets.flat) == [*stream[1:], *[-1] * padding]
    assert plain.segment_ids is plain.positions is None
