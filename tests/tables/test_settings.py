import pytest

from trialweave_protocol.errors import InputError
from trialweave_tables import read_toml


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_any_editor_can_save_a_plan(tmp_path, encoding, end):
    path = tmp_path / "plan.toml"
    path.write_bytes(f'title = "Étude"{end}[a]{end}b = [1]'.encode(encoding))
    assert read_toml(path) == {"title": "Étude", "a": {"b": [1]}}


def test_a_word_processor_can_type_a_plan(tmp_path):
    path = tmp_path / "plan.toml"
    text = """
    a\u00a0=\u00a0[“x # y”, ‘z’, „Crohn’s“, −1]  # it’s “fine
    b = ["“as typed”\u00a0– ok", 'so “is” this', "\\"‘and’"]
    c = '''
    “both” 'lines' '''
    """
    path.write_text(text, encoding="utf-8")
    assert read_toml(path) == {
        "a": ["x # y", "z", "Crohn’s", -1],
        "b": ["“as typed”\u00a0– ok", "so “is” this", '"‘and’'],
        "c": "    “both” 'lines' ",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = 1\nb = “x\nc = 2", "line 2.*straight quotation marks"),
        ('file = "C:\\Users\\me.csv"', "line 1.*Write paths with /"),
        ("a = 0,5", "decimal point"),
        ("a = 1\n\na = 2\n", "line 3"),
        ("a = 1\nb = [1,\n", "line 2"),
        ("", "is empty"),
        pytest.param("a = " + "[" * 5000 + "]" * 5000, "nested", id="arrays"),
        pytest.param("a = " + "{b = " * 40 + "1" + "}" * 40, "nested", id="tables"),
        pytest.param("a." * 400_000 + "a = 1", "nested", id="dotted key"),
        pytest.param("“" * 300_001, "line 1", id="curly quotes"),
        pytest.param('"\\' * 400_000, "line 1", id="escapes"),
        pytest.param("#" * 1_000_001, "limit of 1 MB", id="size"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    path = tmp_path / "plan.toml"
    path.write_bytes(text.encode())
    with pytest.raises(InputError, match=rf"plan\.toml.*{message}"):
        read_toml(path)
