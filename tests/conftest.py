"""The device under test, and a way to run async tests where pytest-asyncio is not installed."""

import asyncio
import inspect
import sys
from importlib.util import find_spec

import pytest
import torch

pytest.register_assert_rewrite("tests.beams.oracles")

# PEFT imports bitsandbytes, which on some processors has `kernels` look on the hub.
if find_spec("bitsandbytes") and "kernels" not in sys.modules:
    sys.modules["kernels"] = None
    __import__("bitsandbytes")
    del sys.modules["kernels"]


def pytest_addoption(parser, pluginmanager):
    parser.addoption("--device", default="cpu", help="where kernel, cache and engine tests run")
    if not pluginmanager.has_plugin("asyncio"):
        for name in "asyncio_mode", "asyncio_default_fixture_loop_scope":
            parser.addini(name, "unused without pytest-asyncio")


def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if pyfuncitem.config.pluginmanager.has_plugin("asyncio"):
        return None
    if not inspect.iscoroutinefunction(test):
        return None
    asyncio.run(
        test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters})
    )
    return True


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("--device"))
