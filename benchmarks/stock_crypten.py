"""A secure matrix-vector product by unmodified CrypTen, with its third-party provider.

The two parties and the provider each run this file in a fresh interpreter, so nothing that the
caller has imported or patched reaches them. Linux only.
"""

import contextlib
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
import types
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

SITE, VALIDATOR, PROVIDER = range(3)


def stock_product(blocks, vector):
    """Multiply the row blocks that `blocks()` yields by `vector`: (product, seconds, bytes sent).

    The blocks are made in the calling process while the parties wait, off the clock.
    """
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        processes, (site, validator, _) = zip(
            *(stack.enter_context(_started(rank, scratch)) for rank in range(3)), strict=True
        )
        _receive(site, processes)
        site.send((None, vector.shape))
        validator.send((vector, vector.shape))
        _receive(site, processes)
        for block in blocks():
            if block.shape[1:] != vector.shape:
                raise ValueError(f"Can't multiply shape {block.shape} by shape {vector.shape}.")
            site.send((block, block.shape))
            validator.send((None, block.shape))
            _receive(site, processes)
        site.send(None)
        validator.send(None)
        return _receive(site, processes)


@contextlib.contextmanager
def _started(rank, scratch):
    environment = os.environ | {
        "DISTRIBUTED_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "lo",
        "RENDEZVOUS": Path(scratch, "rendezvous").as_uri(),
        "WORLD_SIZE": "2",
        "RANK": str(rank),
        "OMP_NUM_THREADS": "1",
    }
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, __file__, str(theirs.fileno())],
            env=environment,
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
    with ours:
        try:
            yield process, ours
        finally:
            process.kill()
            process.wait()


def _receive(link, processes):
    """The next message. Left alone, gloo waits half an hour for a process that has failed."""
    while not link.poll(0.5):
        if any(process.poll() for process in processes):
            raise RuntimeError("A CrypTen process failed.")
    return link.recv()


def _tcp_bytes():
    """The payload that this process's TCP sockets have sent and received, by the kernel's count."""
    total = 0
    for descriptor in os.listdir("/proc/self/fd"):
        # Descriptors of any other kind raise.
        with (
            contextlib.suppress(OSError),
            socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as duplicate,
        ):
            info = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
            total += sum(struct.unpack_from("QQ", info, 120))  # bytes_acked, bytes_received
    return total


def _run(rank, link):
    # CrypTen's model importer needs a part of torch that is gone. Share tensors don't use it.
    importer = types.ModuleType("crypten.nn.onnx_converter")
    vars(importer).update(
        from_onnx=None, from_pytorch=None, from_tensorflow=None, TF_AND_TF2ONNX=False
    )
    sys.modules[importer.__name__] = importer
    import crypten
    import torch
    from crypten.mpc.primitives import ArithmeticSharedTensor

    torch.set_num_threads(1)
    crypten.cfg.mpc.provider = "TTP"
    if rank == PROVIDER:
        crypten.mpc.provider.TTPServer()
        return
    crypten.init()  # noqa: TID251 (the stock set-up is what this file measures)
    parts, seconds = [], 0.0

    def share(array, shape, owner):
        tensor = torch.from_numpy(array) if rank == owner else None
        return ArithmeticSharedTensor(tensor, size=shape, src=owner)

    @contextlib.contextmanager
    def timed():
        nonlocal seconds
        crypten.communicator.get().barrier()
        start = time.perf_counter()
        yield
        crypten.communicator.get().barrier()
        seconds += time.perf_counter() - start
        if rank == SITE:
            link.send("ready")

    # After set-up the provider talks only to the site, so every byte crosses the site's sockets.
    before = _tcp_bytes()
    if rank == SITE:
        link.send("ready")
    message = link.recv()
    with timed():
        vector = share(*message, VALIDATOR)
    while message := link.recv():
        with timed():
            parts.append(share(*message, SITE).matmul(vector).get_plain_text(dst=SITE))
    if rank == SITE:
        link.send((torch.cat(parts).double().numpy(), seconds, _tcp_bytes() - before))
    # Gloo closes a socket when its peer exits, which would lose its count. Wait to be ended.
    link.poll(None)


if __name__ == "__main__":
    _run(int(os.environ["RANK"]), Connection(int(sys.argv[1])))
