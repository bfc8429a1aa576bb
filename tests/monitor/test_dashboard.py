import json
import os
import socket
import urllib.error
import urllib.parse
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families
from selenium import webdriver
from selenium.webdriver.common.by import By

import pyqs
from tests.support import require, wait_until

MARKUP = "<img src=x><b>bold</b> &amp;"


def get(url, **options):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, **options), timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


@pytest.fixture
def browser(tmp_path):
    options = webdriver.ChromeOptions()
    options.binary_location = require("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", f"user-data-dir={tmp_path / 'browser'}"]:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    folders = dict.fromkeys(("XDG_CONFIG_HOME", "XDG_CACHE_HOME"), str(tmp_path / "browser"))
    with webdriver.Chrome(
        options, webdriver.ChromeService(require("chromedriver"), env=os.environ | folders)
    ) as driver:
        yield driver


def test_the_page_is_live_and_shows_users_text_as_text(served, browser):
    server = served(
        f"""
        add(Task(needs, args=[{MARKUP!r}]))
        add(Task(gate, args=["a"], note={MARKUP!r}))
        add(Task(gate, args=["b"], group={MARKUP!r}))
        """,
        "--dashboard",
    )
    url = server.call("status")["dashboard"]
    assert url in server.program.stderr
    browser.get(url)

    def shown(name):
        return browser.execute_script("return document.getElementById(arguments[0]).innerText", name)

    wait_until(lambda: "No node is connected" in shown("nodes"))
    server.node()
    wait_until(lambda: MARKUP in shown("nodes") and shown("failed") == "1")
    assert f"group:{MARKUP}" in shown("queues")
    assert "no node is in the group" in shown("queues")
    assert f"LookupError: no {MARKUP}" in shown("failures")
    assert "in needs" in shown("failures")
    assert not browser.find_elements(By.TAG_NAME, "img")

    browser.find_element(By.TAG_NAME, "summary").click()
    server.open("a")
    wait_until(lambda: shown("done") == "1")
    assert "in needs" not in shown("failures"), "an update opened what the reader had closed"
    assert browser.execute_script("return document.querySelectorAll('#chart rect').length") == 2
    assert browser.get_log("browser") == []
    fetched = browser.execute_script("return performance.getEntriesByType('resource').map(each => each.name)")
    assert set(fetched) == {url.replace("/?", "/status?")}

    server.stop()
    wait_until(lambda: "ended" in shown("link"))


def test_a_cluster_serves_metrics_only_with_the_token_and_only_while_it_lives(capsys):
    with pyqs.Cluster(1, dashboard=True) as cluster:
        url = cluster.dashboard_url
        assert url in capsys.readouterr().err
        list(cluster.map(lambda n: 1 / n, range(5), return_exceptions=True))
        base, token = url.split("/?token=")
        assert base.startswith("http://127.0.0.1:")
        for path in "/", "/status", "/metrics", "/status?token=", "/status?token=%C3%A9", f"/?token={token}x":
            assert get(base + path)[0] == 403
        assert get(f"{base}/status?token={token}", method="POST")[0] == 501
        assert get(f"{base}/script.js?token={token}")[0] == 404
        assert json.loads(get(f"{base}/status?token={token}")[1])["tasks"] == cluster.status()["tasks"]
        address = "127.0.0.1", urllib.parse.urlsplit(url).port
        with socket.create_connection(address):  # a silent visitor holds up nobody
            _, body = get(f"{base}/metrics", headers={"Authorization": f"Bearer {token}"})
        samples = [sample for family in text_string_to_metric_families(body) for sample in family.samples]
        values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
        assert (values["pyqs_tasks_done_total",], values["pyqs_tasks_failed",]) == (4, 1)
        assert (values["pyqs_nodes", "idle"], values["pyqs_queue_jobs", "tasks", "ready"]) == (1, 0)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def test_the_token_can_be_fixed_but_not_short(monkeypatch):
    monkeypatch.setenv("PYQS_DASHBOARD_TOKEN", "a long enough token & more")
    with pyqs.Cluster(1, dashboard=True) as cluster:
        assert cluster.dashboard_url.endswith("token=a+long+enough+token+%26+more")
        assert get(cluster.dashboard_url)[0] == 200
    monkeypatch.setenv("PYQS_DASHBOARD_TOKEN", "short")
    with pytest.raises(pyqs.Error, match="at least 16"):
        pyqs.Cluster(1, dashboard=True)


def test_a_bad_port_is_a_wrong_call(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for port, message in (taken.getsockname()[1], "already in use"), ("server.py", "put files before"):
            server = start("pyqs-server", "-p", 0, "--dashboard", port).wait()
            assert server.status == 2
            assert message in server.stderr
