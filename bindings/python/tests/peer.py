"""The Python peer of tests/languages/pairs, which describes its roles."""

import sys

import ringway
from ringway.rma import Endpoint, Layout, Region

SIZES = [0, 1, 64, 4096, 32768, 32769, 100000, 1048576, 3145733]
PAGE = 4096
PAGES = 64
READ_PAGES = [9, 2, 30, 63, 0]
WRITTEN_PAGES = [5, 40, 17]


def pattern(seed, size):
    """The bytes of which number i is (seed + i) mod 251."""
    start = seed % 251
    return (bytes(range(251)) * (size // 251 + 2))[start : start + size]


def pages(seeds):
    return b"".join(pattern(seed, PAGE) for seed in seeds)


def accept_one(address):
    with ringway.listen(address) as listener:
        print(listener.address, flush=True)
        return listener.accept()


def echo_server(address):
    with accept_one(address) as conn:
        for message in conn:
            conn.send(message)


def echo_client(address):
    with ringway.connect(address) as conn:
        for index, size in enumerate(SIZES):
            conn.send(pattern(2 * index, size))
            assert conn.recv() == pattern(2 * index, size)
            buf = conn.alloc(size)
            buf[:] = pattern(2 * index + 1, size)
            conn.send(buf)
            assert conn.recv() == pattern(2 * index + 1, size)
        conn.finish()
        assert conn.recv() is None


def owner(address):
    region = Region(PAGES * PAGE)
    region.write_at(0, pages(range(PAGES)))
    with Endpoint(accept_one(address)) as endpoint:
        with endpoint.grant("pages", region, writable=True):
            assert endpoint.recv_notice() == b"written"
        seeds = (100 + page if page in WRITTEN_PAGES else page for page in range(PAGES))
        assert bytes(region.lock()) == pages(seeds)
        endpoint.notify(b"checked")
        assert endpoint.recv_notice() is None


def initiator(address):
    region = Region(len(READ_PAGES) * PAGE)
    with Endpoint(ringway.connect(address)) as endpoint:
        remote = endpoint.remote("pages")
        endpoint.read(remote, Layout.pages(PAGE, READ_PAGES), region, (0, len(region))).wait()
        assert bytes(region.lock()) == pages(READ_PAGES)
        region.write_at(0, pages(100 + page for page in WRITTEN_PAGES))
        here = (0, len(WRITTEN_PAGES) * PAGE)
        endpoint.write(remote, Layout.pages(PAGE, WRITTEN_PAGES), region, here).wait()
        endpoint.notify(b"written")
        assert endpoint.recv_notice() == b"checked"


if __name__ == "__main__":
    roles = {
        "echo-server": echo_server,
        "echo-client": echo_client,
        "owner": owner,
        "initiator": initiator,
    }
    roles[sys.argv[1]](sys.argv[2])
