"""Arrays and pickles."""

import io
import pickle
import random

import numpy as np
import pytest
from support import PATIENCE, in_thread

import ringway

DTYPES = [
    "?",
    "u1",
    ">i2",
    "f2",
    "f4",
    "f8",
    "c16",
    "g",
    "S3",
    "U2",
    "V5",
    "M8[ns]",
    "m8[D]",
    [("Order", "i4"), ("größe→", "f8", (2,)), ("when", "M8[s]")],
    np.dtype([("a", "u1"), ("Offset", "f8")], align=True),
]


def random_array(shape, dtype):
    dtype = np.dtype(dtype)
    data = np.random.default_rng(1).bytes(int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape)


def raw(array):
    """The bytes in C order, with the padding between fields."""
    return array.view(f"V{array.itemsize}").tobytes()


def assert_same(received, sent):
    assert (received.dtype, received.shape) == (sent.dtype, sent.shape)
    assert raw(received) == raw(sent)


class Tensor:
    """Has DLPack and no buffer protocol, as PyTorch's tensors do."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return (1, 0)


class OldTensor(Tensor):
    def __dlpack__(self):
        return self.array.__dlpack__()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_dtype_and_shape_goes_as_an_array_and_as_bytes(dtype):
    a, b = ringway.pair()
    cube = random_array((4, 5, 6), dtype)
    for array in [cube, cube.T, cube[::-1, 1:, ::2], cube[:0], cube[1, 2, 3, ...]]:
        a.send_array(array)
        assert_same(b.recv_array(), array)
        a.send(array)
        assert b.recv() == raw(array)


def test_random_strides_are_copied_in_c_order():
    a, b = ringway.pair()
    rng = random.Random(7)
    for _ in range(300):
        shape = [rng.randint(1, 6) for _ in range(rng.randint(1, 5))]
        array = random_array(shape, rng.choice(["u1", "u2", "u4", "u8", "c16"])).copy()
        array = array[tuple(slice(None, None, rng.choice([1, 1, 2, -1, -3])) for _ in shape)]
        array = array.transpose(rng.sample(range(len(shape)), len(shape)))
        repeated = np.broadcast_to(array, (2, *array.shape))
        for data in [array, Tensor(array), OldTensor(array)]:
            a.send(data)
            assert b.recv() == array.tobytes()
        a.send(repeated)
        assert b.recv() == repeated.tobytes()


def test_a_large_array_takes_one_copy_and_one_from_the_pool_none(ends):
    a, b = ends
    array = random_array((300, 400), "f4")
    buf = a.alloc_array(array.shape, array.dtype)
    ringway.as_array(buf)[...] = array
    for data, copies in [(buf, 0), (array, 1), (Tensor(array), 2)]:
        sending = in_thread(a.send_array, data)
        received = b.recv_array()
        sending.result(PATIENCE)
        assert_same(received, array)
        assert not received.flags.writeable and received.ctypes.data % 64 == 0
        assert a.stats().copies == copies
    assert a.info.backend == "tcp" or b.stats().copies == 0


def test_the_array_of_a_buffer_counts_as_a_view():
    a, _b = ringway.pair()
    buf = a.alloc_array(3, "M8[s]")
    array = ringway.as_array(buf)[1:]
    with pytest.raises(BufferError):
        a.send(buf)
    assert array.shape == (2,)


def test_an_array_message_is_an_npy_file():
    a, b = ringway.pair()
    array = random_array((2, 3), "i4").T
    a.send_array(array)
    assert_same(np.load(io.BytesIO(b.recv())), array)
    file = io.BytesIO()
    np.save(file, array)
    a.send(file.getbuffer())
    received = b.recv_array(writable=True)
    assert_same(received, array)
    assert received.flags.writeable
    a.finish()
    assert b.recv_array() is None


@pytest.mark.parametrize(
    "array",
    [
        np.array([{}]),
        np.array(["text"], np.dtypes.StringDType()),
        np.zeros(1, [("when", "M8[s]"), ("what", "O")]),
        np.zeros(1, [("a", "i4"), ("b", "O")]),
    ],
    ids=lambda array: str(array.dtype),
)
def test_pointers_are_never_sent(array):
    a, b = ringway.pair()
    for send in [a.send, a.send_array]:
        with pytest.raises(TypeError, match="send_pickle"):
            send(array)
    a.send_pickle(array)
    assert b.recv_pickle().tolist() == array.tolist()


def npy(header, data=b""):
    return b"\x93NUMPY\x02\x00" + len(header).to_bytes(4, "little") + header.encode() + data


@pytest.mark.parametrize(
    "message",
    [
        b"",
        b"plain bytes, and no array",
        b"\x93NUMPY\x02\x00\xff\xff\xff\xff",
        npy("print('hello')"),
        npy("(" * 5000),
        npy("{}"),
        npy(" " * 70000 + "{'descr': 'u1', 'fortran_order': False, 'shape': (0,)}"),
        npy("{'descr': 'O', 'fortran_order': False, 'shape': (1,)}", bytes(8)),
        npy("{'descr': 'u1', 'fortran_order': False, 'shape': (-1, -1)}", bytes(1)),
        npy("{'descr': 'u1', 'fortran_order': False, 'shape': (9,)}", bytes(8)),
        npy("{'descr': 'u1', 'fortran_order': False, 'shape': (0, " + "9" * 30 + ")}"),
    ],
    ids=lambda message: f"{len(message)} bytes",
)
def test_a_malformed_array_is_a_value_error(message):
    with pytest.raises(ValueError):
        ringway.as_array(message)


def test_the_arrays_of_a_pickle_are_copied_once(ends):
    a, b = ends
    sent = {"name": "layer", "weights": random_array((200, 300), "f8"), "bias": np.eye(3).T}
    sending = in_thread(a.send_pickle, sent)
    message = b.recv()
    sending.result(PATIENCE)
    received = ringway.unpickle(message)
    assert received["name"] == "layer"
    for name in ["weights", "bias"]:
        assert_same(received[name], sent[name])
        assert np.shares_memory(received[name], np.frombuffer(message, np.uint8))
        assert received[name].ctypes.data % 64 == 0 and not received[name].flags.writeable
    assert a.stats().copies == 1


def test_none_is_an_object_and_the_end_is_an_error():
    a, b = ringway.pair()
    a.send_pickle(None)
    a.send_pickle(np.zeros(3))
    a.finish()
    assert b.recv_pickle() is None
    assert b.recv_pickle(writable=True).flags.writeable
    with pytest.raises(EOFError):
        b.recv_pickle()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_nothing_is_unpickled_unasked():
    a, b = ringway.pair()
    for _ in range(2):
        a.send_pickle(Trap())
    a.send(pickle.dumps(Trap()))
    assert isinstance(b.recv(), ringway.Message)
    with pytest.raises(ValueError):
        b.recv_array()
    with pytest.raises(ValueError, match="not from send_pickle"):
        b.recv_pickle()


def test_a_pickle_that_is_cut_short_is_a_value_error():
    a, b = ringway.pair()
    a.send_pickle(np.zeros(10))
    message = bytes(b.recv())
    for length in range(len(message)):
        with pytest.raises(ValueError):
            ringway.unpickle(message[:length])


def test_renaming_the_fields_of_one_array_changes_no_other():
    a, b = ringway.pair()
    for _ in range(2):
        a.send_array(np.zeros(1, [("x", "i4"), ("y", "i4")]))
        dtype = b.recv_array().dtype
        assert dtype.names == ("x", "y")
        dtype.names = ("y", "x")


def test_an_array_that_is_larger_than_memory_is_an_error():
    a, _b = ringway.pair()
    huge = np.broadcast_to(np.uint8(0), 1 << 60)
    for call in [a.send, a.abort, lambda data: ringway.rma.Region(1).write_at(0, data)]:
        with pytest.raises((ValueError, MemoryError)):
            call(huge)


def test_a_tensor_that_could_be_resized_is_no_region():
    with pytest.raises(TypeError, match="numpy"):
        ringway.rma.Region.register(Tensor(np.zeros(8)))
