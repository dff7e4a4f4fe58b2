"""The console as a steward meets it: a real server on loopback, in headless Chromium."""

import os
import queue
import re
import threading
from pathlib import Path

import httpx
import pytest

from commandline import PLAN, trialweave, trialweave_site
from deployment.institutions import Institutions, succeed
from simulated import trial
from trialweave import Results
from trialweave_site.console.app import serve
from trialweave_site.settings import Settings

TITLE = "<script>alert(1)</script> & age"
MACHINERY = r"(?i)\b(permits?|standings?|epochs?|rosters?|contracts?|digest|steered|envelope)\b"


class Console:
    def __init__(self, folder):
        self.folder, addresses = folder, queue.Queue()
        arguments = folder, 0, "a login", addresses.put
        self.thread = threading.Thread(target=serve, args=arguments, daemon=True)
        self.thread.start()
        self.address = addresses.get(timeout=60)
        self.origin = self.address.partition("/?")[0]
        self.client = httpx.Client(trust_env=False, follow_redirects=True, timeout=60)

    def enter(self):
        page = self.client.get(self.address)
        self.base, self.csrf = str(page.url), re.search(r'"csrf" value="(.+?)"', page.text)[1]
        return self

    def get(self, path, **query):
        return self.client.get(self.base + path, params=query)

    def post(self, path, upload=None, **fields):
        files = upload and {"file": (upload.name, upload.read_bytes())}
        data, headers = {"csrf": self.csrf, **fields}, {"Origin": self.origin}
        return self.client.post(self.base + path, data=data, files=files, headers=headers)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "leeds").mkdir()
    trial(200, 1).to_csv(folder / "rows.csv", index=False)
    (tmp_path / "plan.toml").write_text(PLAN.replace("Synthetic", TITLE))
    return folder


@pytest.fixture
def console(folder):
    succeed(trialweave_site("init", "--site", folder, "--data", folder / "rows.csv"))
    console = Console(folder).enter()
    yield console
    console.post("close")
    console.thread.join()


def test_a_manifest_and_a_plan_that_come_in_a_letter(tmp_path):
    federation = Institutions(tmp_path, by_mail=["leeds"], sizes={"leeds": 100})
    federation.operate("add-analyst", "<i>Ada", "--out", tmp_path / "ada")
    federation.found("oslo", 50, "--mailbox")
    federation.run(federation.plan(unapproved=federation.sites))
    [request] = federation.mailbox.glob("leeds*.request")
    console = Console(federation.sites["leeds"]).enter()
    page = console.post("open-request", request).text
    assert "The site oslo joins." in page
    assert "The analyst &lt;i&gt;Ada joins." in page
    assert federation.fingerprint not in page
    assert console.post("join", waiting="yes", fingerprint="0").status_code == 400
    page = console.post("join", waiting="yes", fingerprint=federation.fingerprint).text
    assert "You have joined" in page
    assert "oslo joins" not in page
    assert "It comes from the operator." in console.post("open-request", request).text
    assert "“plan 1”, from the operator" in console.get("").text
    console.post("close")
    console.thread.join()


def test_from_a_data_file_to_a_released_answer(browser, folder, tmp_path):
    own = trial(200, 1).replace({"sex": {"F": "<b>Woman", "M": "Man"}})
    own = own.assign(age=(own.age * 12).round().mask(own.index < 3, 9999), name="Ann Example")
    own.rename(columns={"sex": "GENDER", "age": "MONTHS"}).to_csv(folder / "rows.csv", index=False)
    plan, federation, mailbox = tmp_path / "plan.toml", tmp_path / "fed", tmp_path / "mailbox"
    run = "run", plan, "--out", tmp_path / "out", "--federation", federation, "--mailbox", mailbox
    console, page, events = Console(folder), browser.new_page(), []
    page.on("request", lambda r: r.url.startswith(console.origin) or events.append(r.url))
    page.on("console", lambda note: "status of 400" in note.text or events.append(note.text))
    page.on("dialog", lambda dialog: (events.append(dialog), dialog.dismiss()))
    pictures = os.environ.get("TRIALWEAVE_SCREENSHOTS")

    def screen(name):
        text = page.inner_text("main")
        assert not re.search(MACHINERY, text), text
        assert not page.locator("script, main b").count()
        if pictures:
            page.screenshot(path=Path(pictures, f"{name}.png"), full_page=True)
        return text

    def press(name):
        page.get_by_role("button", name=name, exact=True).first.click()

    def follow(name):
        page.get_by_role("link", name=name, exact=True).first.click()

    def save(link, where):
        with page.expect_download() as download:
            page.get_by_role("link", name=re.compile(link)).click()
        download.value.save_as(path := where / download.value.suggested_filename)
        return path

    def open_request():
        follow("Mailbox")
        page.set_input_files("[type=file]", next(mailbox.glob("*.request")))
        press("Show the answers")

    page.goto(console.address)
    screen("set-up")
    page.get_by_label("Your name").fill("A. Steward")
    press("Set up")
    page.get_by_label("name", exact=True).uncheck()
    press("Save the ticks")
    page.get_by_text("Where the rows are").click()
    assert "200 people" in screen("data")

    follow("Plans")
    page.set_input_files("[type=file]", plan)
    press("Read the plan")
    assert "does not offer age, sex" in screen("plan-unmapped")
    follow("Map age")
    page.get_by_label("Your column").select_option("MONTHS")
    page.get_by_label("Multiply by").fill("0.083333333")
    page.get_by_label("Your code, row 1").fill("9999")
    page.get_by_label("row 1 means missing").check()
    press("Preview")
    assert "3 missing" in screen("number")
    press("Save")
    follow("Map sex")
    page.get_by_label("Your column").select_option("GENDER")
    press("Preview")
    page.get_by_label("code for <b>Woman").fill("F")
    press("Save")
    assert "'Man' is not a listed value" in screen("plan-with-a-mistake")
    follow("Map sex")
    page.get_by_label("code for Man").fill("M")
    press("Preview")
    assert re.search(rf"Man\s+M\s+{sum(own.sex == 'Man')}", screen("codes"))
    press("Save")
    assert "200 people" in screen("plan")

    follow("Federation")
    enrolment = save("Save the enrolment", tmp_path)
    succeed(trialweave("federation", "init", federation))
    added = succeed(trialweave("federation", "add", federation, enrolment))
    page.set_input_files("[type=file]", federation / "manifest.json")
    page.get_by_label("Fingerprint").fill(re.search(r"Fingerprint: (\S+)", added)[1])
    press("Join")
    assert "You are in a federation" in screen("federation")

    assert trialweave(*run).status == 3
    open_request()
    assert "needs your approval" in page.inner_text("main")
    press("Approve")
    assert re.search(r"People \(exact\)\s+100\s+100", screen("mailbox"))
    follow("Held answers")
    press("Refuse")
    assert "Undo the refusal" in screen("held")
    press("Undo the refusal")
    follow("Log")
    assert "released" not in page.inner_text("table")
    while True:
        open_request()
        press("Release, and write the reply")
        screen("reply")
        save(r"Save .*\.reply", mailbox)
        if (ran := trialweave(*run)).status != 3:
            break
    succeed(ran)
    slope = Results.load(tmp_path / "out").to_dict()["analyses"]["by_age"]["estimates"]
    assert slope["treatment:age"]["estimate"] == pytest.approx(0.3, abs=0.35)

    follow("Settings")
    page.get_by_label("Hold every answer").check()
    press("Save the settings")
    screen("settings")
    follow("Backup")
    page.get_by_label("Folder for the backup").fill(str(tmp_path))
    press("Back up")
    assert "Wrote" in screen("backup")
    follow("Overview")
    assert "90 days left" in screen("overview")
    follow("Plans")
    screen("plans")
    press("Revoke")
    follow("Log")
    screen("log")
    page.get_by_label("Search").fill("revoked steward")
    press("Search")
    assert "The search finds 1." in screen("search")
    press("Close the console")
    console.thread.join()
    page.close()
    assert events == []
    settings = Settings.read(folder)
    assert (settings.review, "name" in settings.variables) == (True, False)
    assert "# Plans may use only" in (folder / "site.toml").read_text()


def test_only_the_first_browser_gets_in(console):
    assert console.get("log").status_code == 200
    with httpx.Client(trust_env=False) as other:
        for address in (console.address, console.base, console.base + "static/style.css"):
            assert other.get(address).status_code == 403
    [cookie] = console.client.cookies.jar
    assert (cookie.has_nonstandard_attr("HttpOnly"), len(cookie.path) > 20) == (True, True)
    assert cookie.get_nonstandard_attr("SameSite") == "strict"
    assert "default-src 'none'" in console.get("").headers["content-security-policy"]


@pytest.mark.parametrize(
    "changes",
    [
        {"Host": "rebound.invalid"},
        {"Origin": "http://127.0.0.1"},
        {"Origin": None},
        {"Sec-Fetch-Site": "same-site"},
        {"csrf": "guessed é"},
    ],
)
def test_another_page_can_change_nothing(console, changes):
    def send(changes):
        headers = {k: v for k, v in ({"Origin": console.origin} | changes).items() if v}
        data = {"csrf": headers.pop("csrf", console.csrf), "shown": "age"}
        return console.client.post(console.base + "offer", data=data, headers=headers).status_code

    assert (send(changes), "age" in Settings.read(console.folder).variables) == (403, True)
    assert (send({}), "age" in Settings.read(console.folder).variables) == (200, False)


def open_plan(console):
    page = console.post("open-plan", upload=console.folder.parent / "plan.toml")
    return dict(re.findall(r'name="(plan|data)" value="(\w+)"', page.text))


def test_a_plan_is_approved_only_on_the_data_that_the_steward_read_of(console):
    shown = open_plan(console)
    trial(150, 2).to_csv(console.folder / "rows.csv", index=False)
    assert "changed while you read" in console.post("approve", by="A", days="9", **shown).text
    assert "No plan has been approved" in console.get("plans").text
    assert "9 days left" in console.post("approve", by="A", days="9", **open_plan(console)).text


def test_mistakes_get_a_message_and_change_nothing(console):
    before, policy = (console.folder / "site.toml").read_bytes(), {"policy": "standard"}
    policy |= dict.fromkeys(["budget", "privacy_budget", "smallest_pool", "fewest_sites"], "2")
    mapped = {"do": "save", "variable": "age", "name": "age", "column": "age"}
    rows, plan = console.folder / "rows.csv", open_plan(console)
    for page, words in [
        (console.post("open-plan", upload=rows), ">rows.csv, line"),
        (console.post("open-plan"), "Choose a file"),
        (console.post("open-request", upload=rows), "is not a request"),
        (console.post("join", upload=rows, fingerprint="0"), "is not a federation"),
        (console.post("policy", **policy | {"budget": "many"}), "budget"),
        (console.post("policy", **policy | {"policy": "open"}), "is not offered"),
        (console.post("map", **mapped | {"multiply": "0,5"}), "multiply"),
        (console.post("map", **mapped | {"name": "sex"}), "already"),
        (console.post("map", **mapped | {"column": "aeg"}), "no column"),
        (console.post("source", file="gone.csv"), "does not exist"),
        (console.post("approve", by="A", days="0", **plan), "1 to 3650"),
        (console.post("decide", release="0"), "No held answer"),
        (console.post("write-reply"), "no longer open"),
        (console.post("back-up", target="here"), "whole path"),
        (console.get("plan", plan="rows.csv"), "Choose a plan"),
    ]:
        assert (page.status_code, words in page.text) == (400, True), page.text
    assert (console.folder / "site.toml").read_bytes() == before


def test_a_second_file_and_a_filter(console):
    rows = trial(200, 1).assign(id=range(200))
    rows.drop(columns="y").to_csv(console.folder / "rows.csv", index=False)
    visits = rows[["id", "y"]].loc[rows.index.repeat(2)].assign(visit=["first", "last"] * 200)
    visits.to_csv(console.folder / "visits.csv", index=False)
    second = {"join-file": "visits.csv", "join-filter": "visit", "join-values": "last"}
    page = console.post("source", file="rows.csv", id="id", filter="sex", values="F", **second)
    assert f"has {sum(rows.sex == 'F')} people" in page.text
    kept = {"join-file": "visits.csv", "join-keep": "visit"}
    assert "has 200 people" in console.post("source", file="rows.csv", id="id", **kept).text


def test_the_budget_and_the_agreement_to_many_figures_hold_in_the_console_too(console):
    plan = console.folder.parent / "plan.toml"
    for age in range(12):
        plan.write_text(f"{PLAN}\n[cohort]\nage = {{ min = {age} }}\n")
        shown = open_plan(console)
        if (page := console.post("approve", by="A", days="9", **shown)).status_code != 200:
            break
    assert "tick the box" in page.text
    assert "Approved" in console.post("approve", by="A", days="9", detailed="on", **shown).text
    assert "agreeing to more than one figure" in console.get("log").text
    limits = dict.fromkeys(["budget", "privacy_budget", "smallest_pool", "fewest_sites"], "2")
    console.post("policy", policy="standard", **limits)
    page = console.get("plan", plan=shown["plan"]).text
    assert ("raise `budget`" in page, ">Approve<" in page) == (True, False)


def test_a_file_that_needs_a_setting_to_be_read_does_not_stop_the_set_up(folder):
    (folder / "rows.csv").write_bytes("město,y\nŤok,1\nBrno,2\n".encode("cp1250"))
    console = Console(folder).enter()
    assert console.post("set-up", data="gone.csv", name="brno").status_code == 400
    assert "encoding" in console.post("set-up", data="rows.csv", name="brno").text
    assert "město" in console.post("source", file="rows.csv", encoding="cp1250").text
    assert "Ťok (1)" in console.post("offer", offered="město").text
    console.post("close")
    console.thread.join()
