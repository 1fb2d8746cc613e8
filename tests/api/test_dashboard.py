"""The dashboard, in headless Chromium."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.common import StaleElementReferenceException
from selenium.webdriver.common.by import By
from support import ECHO, eventually, pairs
from support.boost import ON, draw, with_meter
from support.workflow import NAP, SCRIPTED, part, trained

MARKUP = "<img src=x onerror=\"document.title='broken'\"></pre><script>document.title=1</script>"
NOISY = "def main(args):\n    print(args['text'])\n    return {'error': args['text']}\n"
QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1280,900"
)


class Page:
    def __init__(self, driver):
        self.driver = driver

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
        return self.driver.execute_script(script, selector)

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def click(self, selector):
        def attempt():
            try:
                return self.texts(selector) and not self.find(selector).click()
            except StaleElementReferenceException:
                return False

        eventually(attempt)

    def sign_in(self, node, key):
        self.driver.get(f"{node.url}/dashboard")
        self.find("#key").send_keys(key + "\n")
        eventually(lambda: self.find("main").is_displayed() or self.find("#problem").text)


@pytest.fixture(scope="module")
def page():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in QUIET.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield Page(driver)


@pytest.fixture(scope="module", autouse=True)
def _activity(node):
    node.deploy("echo", ECHO, annotations=pairs(web_export=True, slo_ms=30_000))
    node.deploy("noisy one", NOISY)
    for _ in range(5):
        node.result("echo")
    node.invoke("noisy%20one", {"text": MARKUP}).expect(502)


def test_nothing_is_shown_without_a_key(node, page):
    assert node.request("GET", "/manx/v1/overview", key="").status == 401
    page.sign_in(node, "wrong:key")
    assert "authentication is invalid" in page.find("#problem").text
    assert "noisy" not in page.driver.page_source


def test_it_shows_actions_latency_cores_and_tiers_with_nothing_from_outside(node, page):
    page.driver.get_log("browser")
    page.sign_in(node, node.key)
    echo, noisy = (page.texts(f"#actions tbody tr:nth-child({row}) td") for row in (1, 2))
    assert (echo[:2], echo[3:5], noisy[3:5]) == (["echo", "python:3"], ["5", "0"], ["1", "1"])
    assert len(page.texts("#chart path")) == 2
    assert len(page.texts("#cores .core")) >= len(os.sched_getaffinity(0))
    assert "functions" in page.find("#cores").text
    tiers = page.texts("#mechanisms summary")
    assert (len(tiers), tiers[0]) == (7, "lendingsoftware")
    assert " W m" in page.find("#power").text
    name, energy, *target = page.texts("#power tbody tr:first-child td")
    assert (name, energy[-1], target) == ("echo", "J", ["30 s", "100%"])
    fetched = page.driver.execute_script("return performance.getEntries().map(each => each.name)")
    assert all(name.startswith(node.url) for name in fetched if "://" in name)
    assert page.driver.get_log("browser") == []

    node.result("echo")
    eventually(lambda: page.texts("#actions tbody td")[3] == "6")
    page.click("#sign-out")
    assert not page.find("main").is_displayed()


def test_it_shows_boosts_refusals_and_the_budget(start_node, page, tmp_path):
    root = with_meter(tmp_path / "sysroot")
    node = start_node(ON, flags=("--sysroot", str(root)))
    node.cli("boost", "ask", "functions")
    page.sign_in(node, node.key)
    eventually(lambda: "functions 3000 MHz on" in page.find("#power").text)
    assert "300.0 W of a share of 500 W" in page.find("#power").text
    assert "left of 16 h a week" in page.find("#power").text
    draw(root, 900)
    eventually(lambda: "refused: the server's share of power is used" in page.find("#power").text)
    eventually(lambda: "Scaling out: functions." in page.find("#power").text)
    page.click("#sign-out")


def test_a_log_and_a_result_stay_text(node, page):
    page.sign_in(node, node.key)
    page.click("#actions button[data-key='noisy one']")
    eventually(lambda: len(page.texts("#activations tbody tr")) == 1)
    page.click("#activations tbody button")
    assert MARKUP in eventually(lambda: page.texts("#log"))[0]
    assert (page.texts("main img, main script"), page.driver.title) == ([], "Manx")


def test_a_workflows_timeline_marks_what_was_squashed(node, page):
    for name in ("test", "guessed", "taken"):
        node.deploy(name, SCRIPTED)
    choice = part("if", test="test", consequent="guessed", alternate="taken")
    trained(node, choice, {"test": "result = {'value': True}"})
    node.result("flow", {"test": f"{NAP}; result = {{'value': False}}"})
    page.sign_in(node, node.key)
    assert eventually(lambda: page.texts("#workflow .bad")) == ["squashed: mispredicted"]
    assert page.texts("#workflow td:first-child") == ["test", "guessed", "taken"]
    assert page.find("#workflow rect.squashed").size["width"] > 0


def test_another_namespace_sees_neither_those_actions_nor_the_machine(node, page):
    key = node.new_namespace("team")
    page.sign_in(node, key)
    assert "None yet" in page.find("#actions").text
    assert not page.find("#cores").is_displayed()
    assert node.request("GET", "/manx/v1/overview", key=key).json["machine"] is None


def test_a_web_actions_page_cannot_look_into_the_dashboard(node, page):
    page.driver.get(f"{node.url}/api/v1/web/guest/default/echo.html?html=hello")
    script = """
        const [done] = arguments, opened = open("/dashboard");
        const look = setInterval(() => {
          try { if (!opened.document.getElementById("key")) return; done("readable"); }
          catch (error) { done(error.name); }
          clearInterval(look);
          opened.close();
        }, 50);"""
    assert page.driver.execute_async_script(script) == "SecurityError"
