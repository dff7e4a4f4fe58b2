"""The manual's plans, commands, Python and links are true.

Every block is validated. Words after a fence's language ask for more, and a page's marked blocks
then run in order, in one folder that holds only a copy of examples/:

    run         bash or Python, which must succeed
    file=PATH   is written to that path
    output      each line occurs in what the last run printed; … matches anything
"""

import ast
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import redirect_stdout
from functools import cache
from itertools import dropwhile, groupby
from pathlib import Path
from unittest.mock import patch

import pytest
from markdown_it import MarkdownIt
from pydantic import TypeAdapter
from typer.main import get_command

from trialweave import commands as analyst
from trialweave_protocol.plan import Analysis, Plan
from trialweave_protocol.sections import parse
from trialweave_site import commands as steward
from trialweave_site.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
PROGRAMS = {"trialweave": get_command(analyst.app), "trialweave-site": get_command(steward.app)}
OWN_PATH = re.compile(r"(benchmarks|deploy|docs|examples|tests|\.ci)/[\w./-]*")


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    """The language, marks and text of each."""
    for token in tokens(page):
        if token.type == "fence":
            language, *marks = token.info.split() or ["bash"]
            yield language, marks, token.content


def inline(page, *kinds):
    return [part for token in tokens(page) for part in token.children or () if part.type in kinds]


def anchors(page):
    pairs = zip(tokens(page), tokens(page)[1:], strict=False)
    headings = [text for start, text in pairs if start.type == "heading_open"]
    titles = ["".join(part.content for part in heading.children) for heading in headings]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def invocations(script):
    """The words of each call of our programs."""
    for line in script.replace("\\\n", " ").splitlines():
        if "trialweave" not in line:
            continue
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for _, group in groupby(lexer, lambda word: word[0] in "&|;<>()" if word else False):
            words = list(dropwhile(lambda word: "=" in word or word in ("uv", "run"), group))
            if words and Path(words[0]).name in PROGRAMS:
                yield words


def resolve(words):
    """The subcommand and its arguments. Prose may stop short of one, or write COMMAND."""
    command, rest = PROGRAMS[Path(words[0]).name], words[1:]
    while hasattr(command, "commands") and rest and re.fullmatch("[a-z][a-z-]*", rest[0]):
        assert rest[0] in command.commands, f"no such command: {' '.join(words)}"
        command, rest = command.commands[rest[0]], rest[1:]
    return command, rest


def check_commands(script):
    for words in invocations(script):
        command, arguments = resolve(words)
        if "--help" not in arguments:
            with patch("sys.stdin", io.StringIO("an answer to a prompt\n")):
                command.make_context(" ".join(words), arguments)


def check_mention(code):
    if code.partition(" ")[0] in PROGRAMS:
        command, arguments = resolve(code.split())
        known = {name for each in command.params for name in (*each.opts, *each.secondary_opts)}
        assert set(re.findall("--[a-z-]+", " ".join(arguments))) <= known | {"--help"}, code


def check_toml(text):
    document = tomllib.loads(text)
    if document.keys() == {"analyses"}:
        TypeAdapter(dict[str, Analysis]).validate_python(document["analyses"])
    else:
        parse(Settings if "data" in document else Plan, document, "the block")


def check_python(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom) and "trialweave" in ast.unparse(node):
            exec(ast.unparse(node), {})


CHECKS = {"bash": check_commands, "toml": check_toml, "python": check_python, "json": json.loads}


def follow(page):
    """Do what the page's marked blocks say, in the current folder."""
    names, printed = {}, ""
    for language, marks, text in blocks(page):
        for mark in marks:
            if mark.startswith("file="):
                path = Path(mark.removeprefix("file="))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
            elif mark == "output":
                for line in text.splitlines():
                    pattern = ".*".join(map(re.escape, "".join(line.split()).split("…")))
                    assert re.search(pattern, "".join(printed.split())), f"{line}\n\n{printed}"
            else:
                assert mark == "run", f"unknown mark {mark!r}"
                printed = run_python(text, names) if language == "python" else run_bash(text)


def run_python(text, names):
    with redirect_stdout(io.StringIO()) as out:
        exec(text, names)
    return out.getvalue()


def run_bash(text):
    ran = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", text.replace("uv run ", "")],
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    assert ran.returncode == 0, f"{text}\n{ran.stdout}"
    return ran.stdout


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each_of(PAGES)
def test_plans_commands_and_python_are_valid(page):
    for language, _, text in blocks(page):
        if language in CHECKS:
            CHECKS[language](text)
    for code in inline(page, "code_inline"):
        check_mention(code.content)


@each_of(PAGES)
def test_links_and_paths_lead_somewhere(page):
    for link in inline(page, "link_open", "image"):
        target = link.attrs.get("href") or link.attrs["src"]
        if "://" not in target:
            name, _, anchor = target.partition("#")
            path = (page.parent / name).resolve() if name else page
            assert path.exists(), target
            assert not anchor or anchor in anchors(path), target
    texts = [text for language, _, text in blocks(page) if language == "bash"]
    for word in " ".join(texts + [code.content for code in inline(page, "code_inline")]).split():
        assert not OWN_PATH.fullmatch(word) or (ROOT / word).exists(), word


@each_of([page for page in PAGES if any(marks for _, marks, _ in blocks(page))])
def test_marked_blocks_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "a new user" / "examples")
    monkeypatch.chdir(tmp_path / "a new user")
    follow(page)


def test_every_page_is_linked_from_the_readme():
    linked = {
        link.attrs["href"].partition("#")[0] for link in inline(ROOT / "README.md", "link_open")
    }
    assert {page.relative_to(ROOT).as_posix() for page in PAGES} - linked == {"README.md"}


@pytest.mark.parametrize(
    ("check", "text", "words"),
    [
        (check_commands, "cd a && X=1 uv run trialweave run plan.toml --local a", "out"),
        (check_commands, "trialweave federation start fed", "no such command"),
        (check_mention, "trialweave-site approve PLAN [--weeks N]", "weeks"),
        (check_toml, '[analyses.a]\nmethod = "cate"\nlerner = "s"', "learner"),
        (check_python, "from trialweave.learners import Oracle", "Oracle"),
        (run_bash, "false | true\ntrue", "false"),
    ],
)
def test_a_mistake_would_be_noticed(check, text, words):
    with pytest.raises(Exception, match=words):
        check(text)
