"""docker-compose.yml, without a Docker engine: validated, and its services run as processes."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path

import pytest
import yaml

from commandline import PLAN, trialweave, trialweave_site
from deployment.institutions import succeed
from deployment.services import Proxy, Service, eventually, free_port
from simulated import trial
from trialweave.deployment.compose import compose_text

ROOT = Path(__file__).parents[2]
FILE = ROOT / "docker-compose.yml"
SERVICES = yaml.safe_load(FILE.read_text())["services"]
SITES = [name for name in SERVICES if name.startswith("site-")]

# Imported by every Python process whose path has it.
WITNESS = """\
import os, sys

def witness(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        os.write(record, f"host {arguments[1][0]}:{arguments[1][1]}\\n".encode())
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        os.write(record, f"name {arguments[0]}\\n".encode())
    elif event == "open" and str(arguments[0]).startswith(os.environ["CONTAINER_ROOT"]):
        os.write(record, f"file {os.path.normpath(arguments[0])}\\n".encode())

record = os.open(os.environ["WITNESS"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
sys.addaudithook(witness)
"""


def mounts(service):
    """Source, target, and whether it is read-only."""
    for volume in service["volumes"]:
        if isinstance(volume, dict):
            yield volume["source"], volume["target"], volume["read_only"]
        else:
            source, target, *mode = volume.split(":")
            yield source, target, mode == ["ro"]


def validated(path):
    program = shutil.which("docker-compose")
    if program is None:
        pytest.skip("docker-compose is not installed")
    command = [program, "--file", path, "config", "--format", "json"]
    return json.loads(subprocess.check_output(command))


def test_the_file_is_valid_and_is_what_the_command_writes():
    demo = ROOT / "deploy" / "demo"
    assert FILE.read_text() == compose_text(demo / "plan.toml", demo / "sites", ROOT, ROOT)
    assert validated(FILE)["services"].keys() == {"setup", "link", "coordinator", *SITES}


def test_parties_share_no_network_key_or_data():
    assert len(SITES) == 5
    for one, other in combinations([SERVICES[name] for name in (*SITES, "coordinator")], 2):
        assert not set(one["networks"]) & set(other["networks"])
        for (first, *_), (second, *_) in ((a, b) for a in mounts(one) for b in mounts(other)):
            assert not Path(first).is_relative_to(second)
            assert not Path(second).is_relative_to(first)
    for name in SITES:
        assert [read_only for *_, read_only in mounts(SERVICES[name])] == [False, True]
    assert all(each["internal"] for each in yaml.safe_load(FILE.read_text())["networks"].values())


def test_awkward_names_stay_text_and_a_site_may_be_a_folder(tmp_path):
    sites = tmp_path / "my sites"
    (sites / "own: $folder").mkdir(parents=True)
    (tmp_path / "plan.toml").write_text(PLAN)
    for seed, name in enumerate(["a b.csv", "A_B.csv", "${HOME} é.csv", "own: $folder/rows.csv"]):
        trial(80, seed).to_csv(sites / name, index=False)
    own = sites / "own: $folder"
    succeed(trialweave_site("init", "--site", own, "--data", own / "rows.csv"))
    out = tmp_path / "docker-compose.yml"
    arguments = [tmp_path / "plan.toml", "--local", sites]
    compose = ["federation", "compose", *arguments, "--out", out, "--source", ROOT]
    succeed(trialweave(*compose))
    assert "exists" in trialweave(*compose).err
    where = ["--out", tmp_path / "rehearsal", "--address", "link:9443"]
    for _ in range(2):
        user = f"{os.getuid()}:{os.getgid()}"
        succeed(trialweave("federation", "rehearse", *arguments, *where, "--user", user))
    services = [each for name, each in validated(out)["services"].items() if "site-" in name]
    # Compose prints a literal $ doubled, so that its output is a valid file too.
    sources = {v["source"].replace("$$", "$") for each in services for v in each["volumes"]}
    assert len(sources) == 8
    assert all(Path(source).exists() for source in sources)
    assert sum("--settings" in each["command"] for each in services) == 1


def test_no_service_reaches_the_link_through_a_proxy():
    assert all(each["environment"]["no_proxy"] == "link" for each in SERVICES.values())


def test_the_services_own_commands_end_in_a_report_and_contact_only_the_link(tmp_path):
    root, port = tmp_path / "root", free_port()
    (tmp_path / "sitecustomize.py").write_text(WITNESS)
    for source, target, _ in mounts(SERVICES["setup"]):
        within = root / target[1:]
        within.parent.mkdir(parents=True, exist_ok=True)
        within.mkdir() if source == "./rehearsal" else shutil.copy(ROOT / source, within)
    outside = {
        "0.0.0.0:9443": f"127.0.0.1:{port}",
        "${TRIALWEAVE_USER:-1000:1000}": f"{os.getuid()}:{os.getgid()}",
    }

    def start(name, command):
        words = [f"{root}{word}" if word[0] == "/" else outside.get(word, word) for word in command]
        # The proxy stands in for Docker's network, in which `link` is a host's name.
        service = Service(
            *words,
            HTTPS_PROXY=proxy.url,
            PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]),
            WITNESS=str(tmp_path / name),
            CONTAINER_ROOT=str(root),
        )
        stack.callback(service.kill)
        return service

    def await_health(name):
        eventually(lambda: start(name, SERVICES[name]["healthcheck"]["test"][1:]).wait() == 0)

    with Proxy("link:9443", port) as proxy, ExitStack() as stack:
        setup = start("setup", SERVICES["setup"]["command"])
        assert setup.wait() == 0, setup.log
        start("link", SERVICES["link"]["command"]).await_log("listening")
        await_health("link")
        agents = [start(name, SERVICES[name]["command"]) for name in SITES]
        coordinator = start("coordinator", SERVICES["coordinator"]["command"])
        assert coordinator.wait(400) == 0, coordinator.log
        await_health(SITES[0])
        agents[0].process.terminate()
        assert agents[0].wait() == 0
        assert start(SITES[0], SERVICES[SITES[0]]["healthcheck"]["test"][1:]).wait() == 1

    results = root / "rehearsal" / "results"
    assert "<svg" in (results / "report.html").read_text()
    analyses = json.loads((results / "results.json").read_text())["analyses"]
    assert [len(each["sites_used"]) >= 4 for each in analyses.values()] == [True] * 3
    assert proxy.asked == {"link:9443"}
    for name, service in SERVICES.items():
        seen = {tuple(line.split(" ", 1)) for line in (tmp_path / name).read_text().splitlines()}
        contacts = {what for kind, what in seen if kind != "file"}
        assert contacts == set() if name == "setup" else contacts == {proxy.url[7:], "127.0.0.1"}
        targets = [root / target[1:] for _, target, _ in mounts(service)]
        for path in (Path(what) for kind, what in seen if kind == "file"):
            assert any(map(path.is_relative_to, targets)), (name, path)
