"""What each way in loads, since that decides how soon it answers."""

import subprocess
import sys

HEAVY = {"torch", "numpy", "transformers", "anyio", "rich", "safetensors"}
OPTIONAL = {
    "fastapi",
    "matplotlib",
    "msgspec",
    "pyarrow",
    "pydantic",
    "ray",
    "trl",
    "uvicorn",
    "valkey",
    "zmq",
}


def modules_added(program, *, after=""):
    script = "\n".join(
        [after, "import sys", "old = set(sys.modules)", program, "print(*set(sys.modules) - old)"]
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_the_package_loads_only_its_extension():
    added = modules_added("import kvgrove")
    others = {name for name in added if name.partition(".")[0] not in sys.stdlib_module_names}
    assert others == {"kvgrove", "kvgrove._native", "lazy_loader"}


def test_no_help_loads_a_dependency():
    program = r"""if True:
        import contextlib, io, re
        from kvgrove.cli.main import main

        commands = [[]]
        for command in commands:
            with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
                main([*command, "--help"])
            assert text.getvalue().startswith(" ".join(["usage: kvgrove", *command]))
            listing = text.getvalue().partition("\n\n")[2]
            commands += [[*command, it] for it in re.findall(r"^    (\w+)", listing, re.M)]
        assert ["generate"] in commands and ["store", "verify"] in commands
    """
    assert not modules_added(program) & (HEAVY | OPTIONAL)


def test_the_cache_loads_no_engine_and_the_engine_no_extra():
    cache = modules_added("from kvgrove import KVCacheManager", after="import torch")
    assert not cache & {"kvgrove.engine", "kvgrove.models", "transformers", "torch._dynamo"}
    everything = modules_added("from kvgrove import *", after="import torch")
    assert "kvgrove.engine" in everything
    assert not everything & {"kvgrove.kernels.cuda", "transformers", "torch._dynamo", *OPTIONAL}
