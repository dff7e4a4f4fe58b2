"""Hypothesis strategies that damage a valid document, in its bytes or in its structure."""

import copy
import json
import os
import tomllib

import tomli_w
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

# A long hunt: FUZZ_EXAMPLES=5000 pytest tests/formats/test_damage.py
EXAMPLES = os.environ.get("FUZZ_EXAMPLES")
fuzzing = settings(
    max_examples=int(EXAMPLES or 40),
    derandomize=not EXAMPLES,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

_ODD = [0, 1, -1, 2**63, 10**400, 1e308, 1e-320, float("nan"), float("inf"), True, [], {}, [[]]]
_ODD += ["", " ", "\0", "..", "a/b", "é\u202e", "x" * 5000, "0" * 64]


def _places(node):
    """Each container with each of its keys, taking only the ends of a long list."""
    if isinstance(node, dict):
        return list(node)
    return sorted({0, len(node) - 1}) if isinstance(node, list) and node else []


@st.composite
def altered(draw, document):
    """With a few values removed, repeated, renamed, moved or replaced."""
    document = copy.deepcopy(document)
    random = draw(st.randoms(use_true_random=True))

    def somewhere():
        parent, key = document, random.choice(_places(document))
        while _places(parent[key]) and random.random() < 0.85:
            parent, key = parent[key], random.choice(_places(parent[key]))
        return parent, key

    for _ in range(draw(st.integers(1, 2))):
        if not document:
            break
        (parent, key), (other, other_key) = somewhere(), somewhere()
        change = random.choice(["remove", "repeat", "move", "replace", "replace"])
        if change == "remove":
            del parent[key]
        elif change == "repeat" and isinstance(parent, list):
            parent.append(copy.deepcopy(parent[key]))
        elif change == "repeat":
            parent[str(random.choice([other_key, *_ODD]))] = parent.pop(key)
        else:
            parent[key] = copy.deepcopy(
                other[other_key] if change == "move" else random.choice(_ODD)
            )
    return document


@st.composite
def corrupted(draw, content):
    """With a stretch of bytes overwritten, lost or added, or the end cut off."""
    random = draw(st.randoms(use_true_random=True))
    start, noise = random.randrange(len(content)), draw(st.binary(max_size=4))
    end = start + random.choice([0, 1, len(noise), len(noise), 100, len(content)])
    return content[:start] + noise + content[end:]


def damaged_json(content):
    return corrupted(content) | altered(json.loads(content)).map(lambda d: json.dumps(d).encode())


def damaged_toml(content):
    document = tomllib.loads(content.decode())
    return corrupted(content) | altered(document).map(lambda d: tomli_w.dumps(d).encode())
