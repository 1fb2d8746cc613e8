"""`make install`, `make deb`, and the files in deploy/. tests/packaging installs and runs them."""

import json
import re
import subprocess

import pytest
from support import ECHO, TestNode

from manx_tools.guest.kernels import run
from manx_tools.node import MANX, ROOT


def make(*arguments):
    return run("make", "-C", ROOT, f"--assume-old={MANX.relative_to(ROOT)}", *arguments)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_install_honours_destdir_and_keeps_an_edited_configuration(tmp_path):
    settings = (f"DESTDIR={tmp_path}/a stage", "PREFIX=/opt/manx")
    make("install", *settings)
    prefix = tmp_path / "a stage/opt/manx"
    assert len(files_in(prefix)) == len(files_in(tmp_path))
    wanted = {"bin/manx", "share/man/man1/manx.1", "share/bash-completion/completions/manx"}
    assert wanted <= files_in(prefix)
    unit = (prefix / "lib/systemd/system/manx-server.service").read_text()
    assert "ExecStart=/opt/manx/bin/manx serve --config /opt/manx/etc/manx/manx.toml" in unit

    (prefix / "etc/manx/manx.toml").write_text("# mine")
    make("install", *settings)
    make("uninstall", *settings)
    assert files_in(prefix) == {"etc/manx/manx.toml"}
    assert (prefix / "etc/manx/manx.toml").read_text() == "# mine"


def test_the_installed_program_serves_and_its_units_verify(tmp_path):
    make("install", f"PREFIX={tmp_path}")
    with TestNode(tmp_path / "node", command=[tmp_path / "bin/manx"]) as node:
        node.deploy("echo", ECHO)
        assert node.result("echo", {"a": 1}) == {"a": 1}
    command = ["systemd-analyze", "verify", "--man=no", *tmp_path.glob("lib/systemd/system/*")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@pytest.mark.full
def test_the_main_package_does_not_need_the_modules():
    make("deb", "VERSION=9.9")
    main, modules = (
        ROOT / f"build/deb/{name}.deb" for name in ("manx_9.9_amd64", "manx-dkms_9.9_all")
    )
    assert "dkms" not in run("dpkg-deb", "--field", main, "Depends", "Recommends")
    assert "./lib/systemd/system/manx-agent.service" in run("dpkg-deb", "--contents", main)
    assert "./usr/src/manx_lend-9.9/lend/main.c" in run("dpkg-deb", "--contents", modules)
    allocator = ROOT / "build/deb/manx-tcmalloc_9.9_amd64.deb"
    assert "./usr/lib/libmanx_tcmalloc.so" in run("dpkg-deb", "--contents", allocator)
    for archive in (ROOT / "build/deb").iterdir():
        archive.unlink()


def test_the_grafana_dashboard_plots_only_metrics_that_exist(start_node):
    node = start_node("limits.invocations_per_minute = 1")
    node.deploy("echo", ECHO)
    assert [node.invoke("echo").status for _ in "ab"] == [200, 429]
    served = set(re.findall(r"^manx_\w+", node.request("GET", "/metrics").body.decode(), re.M))
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    plotted = set(re.findall(r"manx_\w+", " ".join(queries)))
    assert len(plotted) > 10
    assert plotted <= served
