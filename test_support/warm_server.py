"""The program behind `warm.py`: it imports some modules, and then forks for each request.

Its arguments are a socket's descriptor and the modules. It first sends the names of the variables
that those imports read. A request is (arguments, folder, environment) with the three standard
files, and the answers are the fork's pid and then its exit status. It ends when the socket closes.
"""

import atexit
import contextlib
import gc
import importlib
import os
import runpy
import socket
import sys
import tempfile
import warnings
from multiprocessing.connection import Connection


def variables_read_by_importing(modules):
    names, kind = set(), type(os.environ)
    look_up = kind.__getitem__

    def noting(environment, name):
        # A copy of the whole environment depends on no name in particular.
        if sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):
            names.add(name)
        return look_up(environment, name)

    kind.__getitem__ = noting
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        kind.__getitem__ = look_up
    return names


def serve(descriptor, modules):
    """Returns only in a fork, with its request and its standard files."""
    gc.disable()
    with Connection(descriptor) as requests, socket.socket(fileno=os.dup(descriptor)) as carrier:
        # Asking whether there is a GPU would otherwise start CUDA, and no fork could use it.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        requests.send(variables_read_by_importing(modules))
        gc.freeze()  # A collection in a fork would copy every page of these objects.
        gc.enable()
        with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
            while True:
                request = requests.recv()
                files = socket.recv_fds(carrier, 1, 3)[1]
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", DeprecationWarning)  # Of numpy's idle threads.
                    pid = os.fork()
                if pid == 0:
                    return *request, files
                for file in files:
                    os.close(file)
                requests.send(pid)
                requests.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def become(arguments, folder, environment, files):
    """Do what `python ARGUMENTS` would. The interpreter then ends in its usual way."""
    for standard, file in enumerate(files):
        os.dup2(file, standard)
        os.close(file)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    importlib.invalidate_caches()
    # New processes draw different numbers.
    sys.modules["torch"].default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if "triton" in sys.modules:
        atexit.register(gc.unfreeze)  # It would report its frozen objects as leaks.

    sys.orig_argv = [sys.executable, *arguments]
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], os.getcwd()
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.realpath(arguments[0]))
        runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")


become(*serve(int(sys.argv[1]), sys.argv[2:]))
