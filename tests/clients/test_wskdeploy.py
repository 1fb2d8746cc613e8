"""OpenWhisk's deployment tool, unchanged."""

import json
import subprocess

from support import eventually

from manx_tools.node import OWN, ROOT

MANIFEST = """
project:
  name: shop
  packages:
    shop:
      version: 1.0
      license: Apache-2.0
      inputs:
        currency: EUR
      actions:
        price:
          function: price.py
          inputs:
            unit: 3
          limits:
            timeout: 5000
        label:
          function: label.js
        page:
          function: page.py
          runtime: python:3
          web: true
      sequences:
        quote:
          actions: price, label
      triggers:
        ordered:
        nightly:
          feed: /whisk.system/alarms/alarm
          inputs:
            cron: "0 3 * * *"
      rules:
        on-order:
          trigger: ordered
          action: quote
"""
FILES = {
    "manifest.yaml": MANIFEST,
    "price.py": "def main(args):\n    return {'total': args['unit'] * args['count']}\n",
    "label.js": "function main({ total, currency }) { return { text: `${total} ${currency}` } }",
    "page.py": "def main(args):\n    return {'body': '<h1>' + args['currency'] + '</h1>'}\n",
}
COLLECTIONS = ("packages", "actions", "triggers", "rules")


def test_a_project_is_deployed_updated_and_removed(node, tmp_path):
    def wskdeploy(*command, manifest="manifest.yaml"):
        target = ("--apihost", node.url, "--auth", node.key, "--namespace", "guest")
        done = subprocess.run(
            [ROOT / "build/go/wskdeploy", *command, *target, "-m", manifest],
            cwd=tmp_path,
            env={"HOME": str(tmp_path)},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stdout + done.stderr

    def counts():
        return [len(node.get(collection).json) for collection in COLLECTIONS]

    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    wskdeploy()
    assert counts() == [1, 4, 2, 1]
    assert node.request("GET", "/api/v1/web/guest/shop/page", key="").body == b"<h1>EUR</h1>"
    node.request("POST", f"{OWN}/triggers/ordered", {"count": 2}).expect(202)
    (quote,) = eventually(lambda: node.get("activations?name=shop/quote&docs=true").json)
    assert quote["response"]["result"] == {"text": "6 EUR"}
    assert json.loads(node.cli("trigger", "schedule", "nightly").stdout)["status"]["active"]

    (tmp_path / "manifest.yaml").write_text(MANIFEST.replace("EUR", "NOK"))
    wskdeploy("sync")
    assert node.result("shop/quote", {"count": 1}) == {"text": "3 NOK"}
    wskdeploy("export", "--projectname", "shop", manifest="exported/manifest.yaml")
    assert "0 3 * * *" in (tmp_path / "exported/manifest.yaml").read_text()
    wskdeploy("undeploy")
    assert counts() == [0, 0, 0, 0]
