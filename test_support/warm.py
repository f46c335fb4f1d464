"""Runs Python commands in forks of a process that has imported torch and run nothing.

A fork has the command's own standard files, folder, environment and exit status, and saves the
seconds that importing takes. A new interpreter runs the command instead where

- the caller passes `fresh=True`, because what has been imported is the test's subject;
- the arguments start with an option of Python's other than `-m`;
- the environment differs in a variable that is read as Python starts or as the modules load; or
- `FAKEPG_TEST_FRESH=1` is set, which shows whether a failure is the fork's fault.
"""

import atexit
import contextlib
import os
import py_compile
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

LIGHT = (
    "torch",
    *(f"fakepg._cli.{name}" for name in ("check", "exec", "mirror", "plan", "report")),
)
HEAVY = (*LIGHT, "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel")
# These commands import the heavy modules before they patch torch. `mirror` patches first.
_IMPORT_FIRST = ("run", "check", "plan")
# Prefixes of what C and C++ read at the start. The server notes what Python code reads.
_READ_AT_START = (
    *("PYTHON", "LD_", "LC_", "LANG", "MALLOC_", "ASAN_", "UBSAN_"),
    *("OMP_", "MKL_", "OPENBLAS_", "TORCH_", "PYTORCH_"),
)
# torch sets this one as it loads, in pytest's process as in any other.
_SET_BY_IMPORTS = {"TORCHINDUCTOR_CACHE_DIR"}


def python(*arguments, cwd=".", env=(), stdin="", merged=False, timeout=240, fresh=False):
    """As `subprocess.run` of Python, with its output as text.

    `env` is added to this process's environment. With `merged`, stderr goes to stdout.
    """
    words, environment = [*map(str, arguments)], {**os.environ, **dict(env)}
    has_option = words[0].startswith("-") and words[0] != "-m"
    if not (fresh or has_option or os.environ.get("FAKEPG_TEST_FRESH") == "1"):
        is_heavy = words[:2] == ["-m", "fakepg"] and "".join(words[2:3]) in _IMPORT_FIRST
        server = _server_of(HEAVY if is_heavy else LIGHT)
        if server.suits(environment):
            return server.run(words, os.path.abspath(cwd), environment, stdin, merged, timeout)
    return subprocess.run(
        [sys.executable, *words],
        cwd=cwd,
        env=environment,
        input=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT if merged else subprocess.PIPE,
        text=True,
        timeout=timeout,
    )


def cli(*arguments, **settings):
    """Runs `fakepg` with these arguments. The settings are those of `python`."""
    return python("-m", "fakepg", *arguments, **settings)


def remember_environment():
    """Servers start with the present environment, and not with one that a test has changed."""
    _usual_environment.update(os.environ)


class _Server:
    """A process of `warm_server.py`. It runs one command at a time."""

    def __init__(self, modules):
        self._environment = dict(_usual_environment or os.environ)
        self._socket, theirs = socket.socketpair()
        self._connection = Connection(os.dup(self._socket.fileno()))
        with theirs, tempfile.TemporaryDirectory() as folder:
            # Its frames are under every command's. With this name they are not a user's code.
            source, program = Path(__file__).with_name("warm_server.py"), f"{folder}/warm.pyc"
            py_compile.compile(source, program, "<warm server>", doraise=True)
            self._process = subprocess.Popen(
                [sys.executable, program, str(theirs.fileno()), *modules],
                env=self._environment,
                pass_fds=[theirs.fileno()],
                # Python fits its streams to their kind of file, and a command's are pipes.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
            theirs.close()
            try:
                self._read_by_imports = self._connection.recv()
            except EOFError:
                raise ImportError(self._process.communicate()[1].decode()) from None

    def is_alive(self):
        return self._process.poll() is None

    def suits(self, environment):
        changed = {name for name, _ in environment.items() ^ self._environment.items()}
        changed -= _SET_BY_IMPORTS
        return not any(n in self._read_by_imports or n.startswith(_READ_AT_START) for n in changed)

    def run(self, words, folder, environment, stdin, merged, timeout):
        command, deadline = [sys.executable, *words], time.monotonic() + timeout
        with contextlib.ExitStack() as ours:
            with contextlib.ExitStack() as theirs:
                source, feed = _pipe(theirs, ours)
                pipes = [_pipe(ours, theirs) for _ in range(1 if merged else 2)]
                readers, writers = zip(*pipes, strict=True)
                files = [each.fileno() for each in (source, writers[0], writers[-1])]
                self._connection.send((words, folder, environment))
                socket.send_fds(self._socket, [b"."], files)
                pid = self._connection.recv()
            printed = {reader: bytearray() for reader in readers}
            try:
                has_ended = _exchange(feed, stdin.encode(), printed, deadline)
                has_ended = has_ended and self._connection.poll(deadline - time.monotonic())
            finally:
                if not self._connection.poll():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                status = self._connection.recv()
        texts = [_as_text(each) for each in printed.values()]
        if not has_ended:
            raise subprocess.TimeoutExpired(command, timeout, *texts)
        return subprocess.CompletedProcess(command, status, *texts)

    def close(self):
        self._process.kill()
        self._process.communicate()
        self._connection.close()
        self._socket.close()


_usual_environment = {}
_servers = {}


def _server_of(modules):
    if modules not in _servers or not _servers[modules].is_alive():
        _servers[modules] = _Server(modules)
        atexit.register(_servers[modules].close)
    return _servers[modules]


def _pipe(closes_reader, closes_writer):
    reader, writer = os.pipe()
    return (
        closes_reader.enter_context(open(reader, "rb", buffering=0)),
        closes_writer.enter_context(open(writer, "wb", buffering=0)),
    )


def _exchange(feed, unsent, printed, deadline):
    """Write `unsent`, and read each pipe of `printed` to its end. False if time runs out."""
    os.set_blocking(feed.fileno(), False)
    with selectors.DefaultSelector() as selector:
        selector.register(feed, selectors.EVENT_WRITE)
        for reader in printed:
            selector.register(reader, selectors.EVENT_READ)
        while selector.get_map():
            if (seconds := deadline - time.monotonic()) <= 0:
                return False
            for key, _ in selector.select(seconds):
                if (file := key.fileobj) is feed:
                    try:
                        unsent = unsent[feed.write(unsent) or 0 :]
                    except BrokenPipeError:
                        unsent = b""
                    has_more = bool(unsent)
                else:
                    printed[file] += (piece := file.read(2**16))
                    has_more = bool(piece)
                if not has_more:
                    selector.unregister(file)
                    file.close()
    return True


def _as_text(data):
    """With universal newlines, as `subprocess` gives it."""
    return data.decode().replace("\r\n", "\n").replace("\r", "\n")
