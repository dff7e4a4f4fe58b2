import pytest

pytest_plugins = ["pytester"]


@pytest.mark.parametrize(
    ("ci", "outcomes"), [("true", {"failed": 1, "errors": 3}), ("", {"skipped": 4})]
)
def test_every_way_to_skip_fails_in_ci_alone(pytester, monkeypatch, ci, outcomes):
    monkeypatch.setenv("CI", ci)
    pytester.makepyfile(
        test_module="import pytest; pytest.importorskip('no_such_module')",
        test_others="""
            import pytest

            @pytest.fixture
            def data(): pytest.skip()

            def test_by_fixture(data): pass

            def test_by_call(): pytest.skip()

            @pytest.mark.skipif(True, reason="")
            def test_by_mark(): pass
        """,
    )
    ran = pytester.runpytest("-p", "no_skips", "--continue-on-collection-errors")
    ran.assert_outcomes(**outcomes)
