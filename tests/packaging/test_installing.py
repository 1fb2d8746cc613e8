"""The packages, `make install` and the image's settings, in a clean Debian."""

import json
import re
import shutil

from manx_tools.guest import kernels
from manx_tools.guest.kernels import run
from manx_tools.node import MANX, ROOT

CREATE = "manx action create hello /hello.py >/dev/null"
INVOKE = "manx action invoke hello --result -p name Ada"
MODULES = ("flow", "lend", "tile")
HELLO = {"hello": "Ada"}


def test_the_package_is_installed_upgraded_restored_removed_and_purged(root, packages):
    root.install(packages / "manx-1.0.deb")
    assert json.loads(root.run(f"serve; {CREATE}; {INVOKE}; manx backup /a.zip >&2; stop")) == HELLO
    assert root.run("systemd-analyze verify --man=no /lib/systemd/system/manx-* 2>&1") == ""
    assert root.run("stat -c '%a %G' /etc/manx") == "750 manx"

    root.run("echo '# mine' >>/etc/manx/manx.toml")
    root.install(packages / "manx-1.1.deb")
    assert json.loads(root.run(f"serve; {INVOKE}; stop")) == HELLO
    key = root.run("dpkg --remove manx >&2; cat /var/lib/manx-server/auth")
    assert root.run("tail -1 /etc/manx/manx.toml") == "# mine"
    root.run("dpkg --purge manx")
    assert root.run("find / -xdev -name '*manx*' ! -path '/tmp/*'") == ""

    root.install(packages / "manx-1.1.deb")
    root.run("serve; stop; manx backup --restore --force /a.zip")
    assert json.loads(root.run(f"serve; {INVOKE} --auth {key}; stop")) == HELLO


def test_dkms_builds_signs_upgrades_and_removes_the_module(whole, packages, kernel, tmp_path):
    root = whole.copy(tmp_path / "root")
    release = kernel.headers.name.removeprefix("linux-headers-")
    assert "DKMS" in root.run(f"modinfo -F signer /lib/modules/{release}/updates/dkms/manx_lend.ko")
    root.install(packages / "manx-dkms-1.1.deb")
    installed = [f"manx_{name}/1.1, {release}, x86_64: installed" for name in MODULES]
    assert root.run("dkms status").splitlines() == installed

    root.run(f"echo '#error broken' >>/lib/modules/{release}/build/include/generated/autoconf.h")
    root.run("dpkg --purge manx-dkms; dpkg --install /tmp/manx-dkms-1.0.deb")
    assert "uses its software tier" in root.errors
    assert root.run("dpkg --audit; find /lib/modules -name 'manx*'") == ""
    assert json.loads(root.run(f"serve; {CREATE}; {INVOKE}; stop")) == HELLO
    root.run("dpkg --purge manx-dkms")
    assert root.run("dkms status; find /usr/src /var/lib/dkms -name 'manx*'") == ""
    shutil.rmtree(root.path)


def test_a_module_that_does_not_build_fails_no_kernels_installation(whole, tmp_path):
    root = whole.copy(tmp_path / "root")
    headers = kernels.obtain("6.12").headers.name
    release = headers.removeprefix("linux-headers-")
    root.run("echo '#error broken' >>/usr/src/manx_lend-1.0/lend/main.c")
    assert f"manx_lend was not built for {release}" in root.install(headers) + root.errors
    # This is what the kernel's own package runs.
    root.run(f"run-parts --exit-on-error --arg={release} /etc/kernel/postinst.d")
    assert root.run("dpkg --audit") == ""
    built = root.run(f"ls /lib/modules/{release}/updates/dkms").split()
    assert [name.partition(".")[0] for name in built] == ["manx_flow", "manx_tile"]

    root.run(f"dpkg --remove manx-dkms; /etc/kernel/postinst.d/manx-dkms {release}")
    assert root.run("dkms status; find /lib/modules -name 'manx*'") == ""
    shutil.rmtree(root.path)


def test_an_install_from_a_clone_outlives_the_clone(root, tmp_path):
    clone = tmp_path / "clone"
    run("git", "clone", "--quiet", f"file://{ROOT}", clone)
    run("make", "-C", clone, "install", f"DESTDIR={root.path}")
    shutil.rmtree(clone)
    page = (ROOT / "docs/reference/packaging.md").read_text()
    manual = page.partition("only a copy of the program")[2]
    root.install("python3", *re.findall(r"`(lib\S+)`", manual.partition("\n\n")[0]))
    script = f"PATH=/usr/local/bin:$PATH; systemd-sysusers; serve; {CREATE}; {INVOKE}; stop"
    assert json.loads(root.run(script)) == HELLO


def test_the_images_settings_serve_openwhisk_and_knative(root):
    def start(*variables):
        settings = " ".join([f"KIND={steps['ARG'].partition('=')[2]};", "env", *env, *variables])
        entry = " ".join(json.loads(steps["ENTRYPOINT"]))
        return f"{settings} setpriv --reuid {steps['USER']} {entry} >&2 &\n"

    def post(port, path, body):
        address = f"http://127.0.0.1:{port}"
        ready = f"wait_for busybox wget -qO- {address}/healthz"
        return f"{ready}; busybox wget -qO- --post-data '{json.dumps(body)}' '{address}{path}'"

    text = (ROOT / "deploy/container/Dockerfile").read_text().replace("\\\n", "")
    steps, env = dict(re.findall(r"^(\w+) (.*)", text, re.M)), re.findall(r"^ENV (.*)", text, re.M)
    root.run(steps["RUN"], online=True)
    shutil.copy(MANX, root.path / steps["COPY"].split()[1].lstrip("/"))
    init = post(steps["EXPOSE"], "/init", {"value": {"code": (root.path / "hello.py").read_text()}})
    call = post(steps["EXPOSE"], "/run", {"value": {"name": "Ada"}})
    assert json.loads(root.run(f"{start()} {init} >&2; {call}")) == HELLO
    knative = start("PORT=9000", "MANX_FUNCTION=/hello.py")
    assert json.loads(root.run(knative + post(9000, "/?name=Ada", {}))) == HELLO
