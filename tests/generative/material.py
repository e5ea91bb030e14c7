"""Weights, images, extractors and oracles that the generative tests share."""

import contextlib
import functools
import http.server
import json
import math
import threading
import time
import zlib

import numpy as np
from PIL import Image
from scipy import linalg, special

import dualutils as du
from support.reference import REFERENCE


@functools.cache
def generated_weights():
    """Inception weights drawn from their names. They test the network, not the published file."""
    weights = {}
    for name, shape in json.loads((REFERENCE / "inception_shapes.json").read_text()).items():
        if name.endswith(("bn.weight", "bn.running_var")):
            low, high = 0.8, 1.2
        else:
            high = 0.1 if len(shape) == 1 else math.sqrt(6 / math.prod(shape[1:]))
            low = -high
        random = np.random.RandomState(zlib.crc32(name.encode()))
        weights[name] = random.uniform(low, high, shape).astype(np.float32)
    return weights


def save_pth(path):
    """The generated weights in torch's format of before version 1.6."""
    import torch

    tensors = {name: torch.from_numpy(x) for name, x in generated_weights().items()}
    torch.save(tensors, path, _use_new_zipfile_serialization=False)


def random_images(*shape, seed=0):
    return np.random.RandomState(seed).randint(0, 256, shape).astype(np.uint8)


def write_folder(folder, images):
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{number:04}.png")
    return folder


def colours(images):
    """A cheap extractor for NHWC images of any size: mean colours, and a softmax of them."""
    features = du.to_numpy(images).mean(axis=(1, 2))
    return features, special.softmax(features / 8, axis=1)


def moments_of(features):
    return features.mean(axis=0), np.cov(features, rowvar=False)


def frechet_by_sqrtm(a, b):
    (mu1, s1), (mu2, s2) = moments_of(a), moments_of(b)
    return np.sum((mu1 - mu2) ** 2) + np.trace(s1 + s2 - 2 * linalg.sqrtm(s1 @ s2).real)


@contextlib.contextmanager
def float32_precision(kernels, precision):
    """Let some of torch's float32 kernels round their operands, as users do for speed."""
    previous, kernels.fp32_precision = kernels.fp32_precision, precision
    try:
        yield
    finally:
        kernels.fp32_precision = previous


@contextlib.contextmanager
def rounded_matmuls():
    """TF32 for matrix products on a GPU, by the switch that every release has."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@contextlib.contextmanager
def serving(body, *, status=200, promised=None, delay=0.0):
    """Serve `body` on loopback. Yields the URL, and a list that grows with each request."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            time.sleep(delay)
            self.send_response(status)
            self.send_header("Content-Length", str(promised or len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/weights.pth", requests
        finally:
            server.shutdown()
            thread.join()
