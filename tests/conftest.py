"""Fixtures that isolate every test from the user's environment, and run commands."""

import logging
import os
import socket
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import pytest
from PIL import Image

# The suite runs on two workers, each of which gets one core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from faceprobe.cli.process import prepare_process

prepare_process()

from faceprobe.errors import UserError  # noqa: E402
from faceprobe.models.backbones.vgg import VGG16ImageNet  # noqa: E402
from tests.helpers import REPOSITORY_ROOT, CapturedOutput  # noqa: E402

SHARED_DIRECTORY = REPOSITORY_ROOT.parent / "shared"
ORIGINAL_GETADDRINFO = socket.getaddrinfo


@pytest.fixture(scope="session", autouse=True)
def isolated_directories(tmp_path_factory):
    """Redirect the data, model and cache directories, so that no test reads the user's."""
    root = tmp_path_factory.mktemp("home")
    os.environ["FACEPROBE_CACHE"] = str(root / "cache")
    parent = SHARED_DIRECTORY if SHARED_DIRECTORY.is_dir() else root
    for kind in ("data", "models"):
        os.environ[f"FACEPROBE_{kind.upper()}"] = str(parent / kind)
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        os.environ[name] = str(root / "wandb")


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    def resolve_loopback(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost", "::1"):
            raise socket.gaierror(f"tests do not reach {host}")
        return ORIGINAL_GETADDRINFO(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)


@pytest.fixture(autouse=True)
def cpu_only(request, monkeypatch):
    """Hide the GPU from tests not marked `gpu`, since recorded results are specific to the CPU."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def stub_charts(request, monkeypatch):
    """Skip rendering, a third of a small job's time, in tests not marked `charts`."""

    def save_blank(chart, directory, formats=("png", "pdf")):
        directory.mkdir(exist_ok=True)
        for extension in formats:
            (directory / f"{chart.name}.{extension}").write_bytes(b"blank")

    def save_blank_image(path, *_):
        Image.new("RGB", (1, 1)).save(path)

    if not request.node.get_closest_marker("charts"):
        monkeypatch.setattr("faceprobe.reporting.charts.BaseChart.save", save_blank)
        monkeypatch.setattr("faceprobe.reporting.contact_sheets._MAX_QUERY_ROWS", 1)
        monkeypatch.setattr("faceprobe.commands.train.save_worst_errors", save_blank_image)


@pytest.fixture(scope="session")
def shared_directory():
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip("needs the real faces and face models in ../shared")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def imagenet_weights(tmp_path_factory):
    try:
        # This is the only download that tests may make.
        with patch("socket.getaddrinfo", ORIGINAL_GETADDRINFO):
            return VGG16ImageNet.fetch_default_weights(tmp_path_factory.mktemp("models"))
    except UserError:
        pytest.skip("needs timm/vgg16.tv_in1k from the model hub")


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command in `tmp_path`, in process to avoid repeated imports."""
    from faceprobe.cli.main import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("faceprobe.cli.process.restart_with_tuned_allocator", lambda: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    handlers, level = list(logging.root.handlers), logging.root.level

    def run(*arguments, expect_failure=False):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["faceprobe", *map(str, arguments)])
        try:
            status = main()
        except SystemExit as exit_request:
            status = exit_request.code
        finally:  # Undo the logging configuration, as exiting the process would.
            logging.root.handlers[:], logging.root.level = handlers, level
            logging.getLogger("hydra").setLevel(logging.NOTSET)
        stdout, stderr = capsys.readouterr()
        output = CapturedOutput(stdout, stderr + (status if isinstance(status, str) else ""))
        assert bool(status) == expect_failure, output
        return output

    return run


@pytest.fixture
def run_cli_subprocess(tmp_path):
    """Return a function that runs a command in a subprocess, in `tmp_path`."""

    def run(*arguments, wait=True):
        command = [sys.executable, "-m", "faceprobe", *map(str, arguments)]
        # Otherwise it would share the wandb service of the tests that ran in this process.
        environment = {k: v for k, v in os.environ.items() if k != "WANDB_SERVICE"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen(
            command, cwd=tmp_path, start_new_session=True, **pipes, env=environment
        )
        if not wait:
            return process
        output = process.communicate(timeout=240)[0]
        assert process.returncode == 0, output
        return output

    return run


@pytest.fixture
def http_server(tmp_path):
    """Yield a directory, and the loopback URL that serves it."""
    directory = tmp_path / "served"
    directory.mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield directory, f"http://127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()
