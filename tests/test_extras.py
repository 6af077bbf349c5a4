"""Without an extra, what needs it gives one line with the command that installs it."""

import os
import subprocess
import sys
import tomllib

import pytest

USES = {
    "cuda": ("cuda", "import kvgrove.kernels.cuda.backend"),
    "images": ("PIL", "kvgrove.Chat([{'content': [{'type': 'image', 'url': ''}], 'role': ''}])"),
    "nixl": ("nixl", "kvgrove.NixlConnector('decode')"),
    "parquet": ("pyarrow", "command('replay', sys.argv[1])"),
    "plot": ("matplotlib", "command('replay', 'no-such-log', '--plot', 'hits.png')"),
    "ray": ("ray", "command('serve', 'no-such-model', '--port', '0', '--replicas', '1')"),
    "serve": ("fastapi", "command('serve', 'no-such-model', '--port', '0')"),
    "trl": ("trl", "import kvgrove.integrations.trl"),
    "valkey": ("valkey", "kvgrove.ValkeyStore('unix:///no-such-socket')"),
}
"""For each extra, one of its packages and a use of it."""

PROGRAM = """if True:
    import sys
    sys.modules[{package!r}] = None
    import kvgrove
    from kvgrove.cli.main import main

    def command(*arguments):
        sys.exit(main(arguments))

    try:
        {use}
    except kvgrove.MissingExtraError as error:
        sys.exit(str(error))
"""


def test_every_extra_is_tried(pytestconfig):
    project = tomllib.loads(pytestconfig.inipath.read_text())["project"]
    assert USES.keys() == project["optional-dependencies"].keys()


@pytest.mark.parametrize("extra", USES)
def test_a_missing_extra_gives_one_line_with_the_command(extra, tmp_path):
    (log := tmp_path / "log.parquet").write_bytes(b"PAR1")
    package, use = USES[extra]
    program = PROGRAM.format(package=package, use=use)
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, "-c", program, log], capture_output=True, text=True, env=environment
    )
    (line,) = done.stderr.splitlines()
    assert package in line
    assert line.endswith(f"In kvgrove's checkout, run: pip install '.[{extra}]'")
    assert (done.returncode, done.stdout) == (1, "")
