"""What the tests of every folder share."""

import os
import sys

import pytest

LIBRARIES = ("disttypes", "pipecomm", "hypothesis", "fakepg._check", "torch.distributed")


os.environ.pop("GITHUB_ACTIONS", None)  # The tests' faulty jobs are not to annotate the workflow.
os.environ["FAKEPG_DRILLS"] = "none"  # The tests of drills ask for them.


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Tests run side by side, and OpenMP's threads spin while they wait for each other."""
    import torch  # Here, so that xdist's controller need not.

    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def libraries_in_the_template():
    """The template imports, once, the libraries that the collected tests have imported.

    Each rank of each world would otherwise import them, which takes as long as a small test.
    """
    from fakepg._compat import internals

    loaded = [
        name
        for name, module in list(sys.modules.items())
        if name.startswith(LIBRARIES) and vars(module).get("__name__") == name
        if vars(module).get("__spec__")
    ]
    with pytest.MonkeyPatch.context() as patches:
        if os.environ.get("FAKEPG_TEST_FRESH") != "1":
            patches.setattr(internals, "HEAVY_MODULES", (*internals.HEAVY_MODULES, *loaded))
        yield
